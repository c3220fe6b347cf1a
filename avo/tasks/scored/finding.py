"""Recognising a task.toml or an OpenEvolve project by the names of its files. Nothing here loads a task."""

import os
import tomllib
from contextlib import suppress
from pathlib import Path

from avo import files
from avo.files import Files
from avo.tasks.scored import repo

CONFIGS = (".yaml", ".yml")


def find(path: Path) -> Path | None:
    """The file that stands for the task: its TOML file, or the evaluator, initial program or config that was named."""
    if path.is_dir():
        if (path / "task.toml").is_file():
            return path / "task.toml"
        return evaluator(path) if programs(path) and not (path / "task.py").exists() else None
    if not path.is_file():
        return None
    if path.suffix == ".toml":
        return path
    folder = project(path)
    named = path in programs(folder) or path.suffix in CONFIGS or path.match("evaluat*.py")
    return path if named and path.stem != "task" and evaluator(folder) and programs(folder) else None


def project(path: Path) -> Path:
    """An OpenEvolve project may keep its configs in a folder of their own."""
    return path.parent.parent if path.suffix in CONFIGS and not evaluator(path.parent) else path.parent


def evaluator(folder: Path) -> Path | None:
    found = sorted(folder.glob("evaluator*.py")) or sorted(folder.glob("evaluat*.py"))
    return found[0] if found else None


def programs(folder: Path) -> list[Path]:
    """What may be the initial program, the likeliest first."""
    found = [path for glob in ("initial*", "init_*") for path in folder.glob(glob) if path.suffix not in CONFIGS]
    return sorted(found, key=lambda path: (path.stem != "initial_program", path.name))


def name(path: Path) -> str:
    if path.suffix == ".toml":
        return path.parent.name if path.stem == "task" else path.stem
    folder = project(path)
    return f"{folder.parent.name}_{folder.name}" if folder.name.isdigit() else folder.name


def belongings(path: Path) -> tuple[Path, Files, list[str]]:
    """A root folder, the files that the task needs by their paths from there, and what had to be left out."""
    declared = {}
    if path.suffix == ".toml":
        with suppress(ValueError):  # the judge names the mistake
            declared = tomllib.loads(path.read_text("utf-8-sig"))
    where = str(declared.get("repo", "."))
    if Path(where).expanduser().is_absolute():
        return path.parent, {path.name: path.read_bytes()}, [f"the repository at {where}, since its path is absolute"]
    source = (project(path) / where).resolve()
    root = Path(os.path.commonpath([source, path.parent]))
    found, left_out, room = {path.relative_to(root).as_posix(): path.read_bytes()}, [], files.MAX_BYTES
    for file in (source / name for name in repo.listing(source, map(str, declared.get("include", [])))):
        relative = file.relative_to(root).as_posix()
        if file.name.startswith(".git"):
            continue
        if file.is_symlink() or not files.is_judged(relative) or not os.access(file, os.R_OK):
            left_out.append(f"{relative!r} is a link, hidden or unreadable")
        elif file.stat().st_size > room:
            left_out.append(f"{relative!r} takes the total past {files.MAX_BYTES >> 20} MiB")
        else:
            found[relative] = file.read_bytes()
            room -= len(found[relative])
    return root, found, left_out[:10] + [f"{len(left_out) - 10:,} more files"] * (len(left_out) > 10)
