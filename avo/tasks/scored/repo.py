"""The files of the user's repository. Nothing here writes to it."""

import functools
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

_NEVER = {".git", "__pycache__", "openevolve_output"}


def matches(name: str, globs: Iterable[str]) -> bool:
    """`*` and `?` stay within one folder, `**` crosses folders, and a folder stands for all that is in it."""
    return any(_pattern(glob).fullmatch(name) for glob in globs)


@functools.cache
def _pattern(glob: str) -> re.Pattern[str]:
    wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/|\*\*|\*|\?)", os.path.normpath(glob))
    return re.compile(".*" if parts == ["."] else "".join(wild.get(part, re.escape(part)) for part in parts) + "(/.*)?")


def git(root: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    plain = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(root), *arguments]
    return subprocess.run(command, capture_output=True, env=plain, stdin=subprocess.DEVNULL)


def listing(root: Path, include: Iterable[str] = ()) -> list[str]:
    """Files and links: those that git does not ignore, or all where git knows none. AVO's own runs stay out."""
    names = set(_listed(root))
    for glob in include:
        fixed = re.sub(r"[^/]*[*?].*", "", glob)
        names |= {name for name in _walk(root, root / fixed) if matches(name, [glob])}
    runs = [
        name.removesuffix("/journal.jsonl") for name in names if re.search(r"(^|/)memory/[^/]+/journal.jsonl$", name)
    ]
    places = tuple(re.sub(r"memory(/[^/]+)$", rf"{kind}\1/", run) for run in runs for kind in ("memory", "workspaces"))
    return sorted(name for name in names if not name.startswith(places) and _NEVER.isdisjoint(name.split("/")))


def _listed(root: Path) -> Iterator[str]:
    found = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard").stdout
    names = [name for name in os.fsdecode(found).split("\0") if name not in ("", "./")]
    if not names:
        yield from _walk(root, root)
    for name in names:
        path = root / name
        if path.is_symlink() or path.is_file():
            yield name
        elif (path / ".git").exists():  # a submodule
            yield from (f"{name.rstrip('/')}/{inner}" for inner in _listed(path))


def _walk(root: Path, start: Path) -> Iterator[str]:
    if start.is_symlink() or start.is_file():
        yield start.relative_to(root).as_posix()
    elif start.is_dir() and start.name not in _NEVER:
        for path in start.iterdir():
            yield from _walk(root, path)
