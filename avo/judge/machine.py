"""What a verdict was measured on."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from avo.judge import sandbox
from avo.judge.devices import Device
from avo.judge.protocol import Machine
from avo.judge.toolchain import Compiler


def survey(device: Device, compilers: Sequence[Compiler], libraries: Sequence[str] = ()) -> Machine:
    versions = {"python": platform.python_version(), "linux": platform.release()}
    versions |= {Path(compiler.command[0]).name: compiler.version for compiler in compilers}
    for name in libraries:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Machine(device=device.describe(), sandbox=sandbox.describe(), versions=versions)
