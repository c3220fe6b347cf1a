"""The one folder in which commands run. It is put back before each, so that no run leaves anything for the next."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

Tree = dict[str, Path | None]
"""Where the content of each file or link is kept, out of any command's reach. None stands for a folder."""
_Mark = tuple[int, int, int]


def _mark(status: os.stat_result) -> _Mark:
    return status.st_ino, status.st_size, status.st_ctime_ns  # no program can set ctime


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True)
        self._placed: dict[str, tuple[Path, _Mark]] = {}

    def show(self, tree: Tree) -> None:
        """Copies only what differs, so a large repository costs one pass over its names."""
        folders = {name for name, source in tree.items() if source is None} | {os.path.dirname(name) for name in tree}
        kept = {}
        for name, status in reversed(list(self._entries())):
            path = self.folder / name
            if stat.S_ISDIR(status.st_mode):
                if name not in folders and not any(path.iterdir()):
                    path.rmdir()
            elif self._placed.get(name) == (tree.get(name), _mark(status)):
                kept[name] = self._placed[name]
            else:
                path.unlink()
        self._placed = kept
        for name, source in tree.items():
            if source is None:
                (self.folder / name).mkdir(parents=True, exist_ok=True)
            elif name not in kept:
                self._placed[name] = source, _mark(_copy(source, self.folder / name).lstat())

    def survey(self) -> tuple[Tree, list[str]]:
        """What is as it was shown, and the names of the files and links that are new or changed."""
        same: Tree = {}
        changed = []
        for name, status in self._entries():
            if stat.S_ISDIR(status.st_mode):
                same[name] = None
            elif name in self._placed and self._placed[name][1] == _mark(status):
                same[name] = self._placed[name][0]
            elif stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IRUSR):
                changed.append(name)
        return same, sorted(changed)

    def keep(self, store: Path) -> Tree:
        """The folder as it is now, such as after a build."""
        same, changed = self.survey()
        target = Path(tempfile.mkdtemp(dir=store))
        return same | {name: _copy(self.folder / name, target / name) for name in changed}

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        """Each folder comes before what is in it. Links are never followed."""
        pending = [""]
        while pending:
            folder = self.folder / (parent := pending.pop())
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                folder.chmod(0o755)
            for entry in list(os.scandir(folder)):
                yield parent + entry.name, entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{parent}{entry.name}/")


def _copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target, follow_symlinks=False)
    return target
