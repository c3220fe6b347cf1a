"""Finding the compilers, and saying what is wrong with them."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from avo.errors import AvoError

CUDA_EXTRA = "pip install '.[cuda13]' in AVO's folder, or '.[cuda12]' with a CUDA 12 driver"


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    @property
    def folders(self) -> list[Path]:
        return installed_in(Path(self.command[0]))

    @property
    def clang(self) -> bool:
        return "clang" in self.version


def installed_in(program: Path) -> list[Path]:
    """The folders that the sandbox has to show for a program. Never the home folder itself."""
    forms = (program, program.resolve())
    return [path.parent if path.parents[1] in (Path.home(), Path("/")) else path.parents[1] for path in forms]


def _ask(command: tuple[str, ...], flag: str) -> str:
    try:
        return subprocess.run([*command, flag], capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise AvoError(f"The compiler {command[0]} does not run ({error}). Reinstall it, or name another.") from error


@functools.cache
def host(cxx: bool = False) -> Compiler:
    variable, names = ("CXX", ("c++", "g++", "clang++")) if cxx else ("CC", ("cc", "gcc", "clang"))
    chosen = shlex.split(os.environ.get(variable, ""))
    path = next(filter(None, map(shutil.which, chosen[:1] or names)), None)
    if path is None:
        raise AvoError(
            f"No {'C++' if cxx else 'C'} compiler was found (tried {', '.join(chosen[:1] or names)}). "
            f"Install one (on Debian or Ubuntu: apt install build-essential), or set {variable}."
        )
    command = (os.path.abspath(path), *chosen[1:])
    return Compiler(command, _ask(command, "--version").partition("\n")[0])


@functools.cache
def nvcc(arch: str | None = None) -> Compiler:
    if not find_spec("cupy"):
        raise AvoError(f"CUDA is compiled and loaded through CuPy, which is not installed. Run {CUDA_EXTRA}.")
    from cupy.cuda import get_nvcc_path

    command = tuple((get_nvcc_path() or "").split())
    if not command or not (path := shutil.which(command[0])):
        raise AvoError("nvcc was not found. Install the CUDA toolkit, and put nvcc on PATH or set CUDA_PATH.")
    command = (os.path.abspath(path), *command[1:])
    release = re.search(r"V(\d[\d.]*)", _ask(command, "--version"))
    version = f"nvcc {release[1] if release else '(unknown version)'}"
    if arch and arch.rstrip("af") not in _ask(command, "--list-gpu-code").split():
        raise AvoError(
            f"{version} cannot build for {arch}. Install a CUDA toolkit that can (sm_90a needs 12.0, Blackwell 12.8), "
            "and set NVCC to its nvcc."
        )
    return Compiler(command, version)


def installed(gpu: bool) -> list[Compiler]:
    """A missing one is an error only for a candidate that needs it."""
    found = []
    for find in (host, nvcc) if gpu else (host,):
        with suppress(AvoError):
            found.append(find())
    return found
