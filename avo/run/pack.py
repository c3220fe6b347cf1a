"""A run as one file: its repository as a git bundle, its memory, its working files and a task of the user's own."""

import io
import shutil
import tarfile
import tempfile
from pathlib import Path

from avo import files
from avo.errors import AvoError, UsageError
from avo.files import Files
from avo.judge.transports import HERE
from avo.lineage import Lineage
from avo.memory.events import TaskChanged
from avo.memory.store import CHECKPOINT, JOURNAL, Store, read_checkpoint
from avo.run.home import ROUTE, Place, home
from avo.tasks import catalog

MAX_UNPACKED_BYTES = 8 << 30
_BUNDLE = "lineage.bundle"


def pack(place: Place, file: Path) -> list[str]:
    """Works on a live run too. Returns what was left out."""
    if file.exists():
        raise UsageError(f"{file} already exists. Choose another name, or remove it.")
    store = Store(place.memory)  # before the bundle, which then holds every commit that the journal names
    content = {
        CHECKPOINT: store.memory.model_dump_json().encode(),
        JOURNAL: store.journal.read_bytes()[: store.memory.offset],
    }
    content |= {f"verdicts/{path.name}": path.read_bytes() for path in (place.memory / "verdicts").glob("[!.]*")}
    parts = {"workspace": files.gather(place.workspace)}
    if (scratch := place.workspace / files.SCRATCH).is_dir() and not scratch.is_symlink():
        parts[f"workspace/{files.SCRATCH}"] = files.gather(scratch, skip=("output",))  # the agent's notes cite it
    if (task := catalog.path_of(store.memory.source)) and task.exists():
        parts["task"] = catalog.belongings(store.memory.source)[1:]
    left_out: list[str] = []
    for name, (found, refused) in parts.items():
        hidden = [path for path in found if not files.is_judged(f"{name}/{path}")]  # `unpack` would refuse them
        content |= {f"{name}/{path}": data for path, data in found.items() if path not in hidden}
        left_out += [f"{name}: {problem}" for problem in (*refused, *(f"{path} is hidden" for path in hidden))]
    with tempfile.TemporaryDirectory() as folder:
        Lineage(place.workspace).bundle(Path(folder, _BUNDLE))
        content[_BUNDLE] = Path(folder, _BUNDLE).read_bytes()
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, data in content.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    files.replace_atomically(file, packed.getvalue())
    return left_out


def read_pack(file: Path) -> Files:
    content: Files = {}
    room = MAX_UNPACKED_BYTES
    try:
        with tarfile.open(file) as archive:
            for member in archive:
                if (room := room - member.size) < 0:
                    raise UsageError(f"{file} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB, the limit.")
                if not member.isfile() or not files.is_judged(member.name):
                    raise tarfile.TarError(f"it holds {member.name!r}")
                content[member.name] = archive.extractfile(member).read()  # type: ignore[union-attr]
        if not {CHECKPOINT, JOURNAL, _BUNDLE} <= content.keys():
            raise tarfile.TarError("it lacks the memory or the repository")
    except (tarfile.TarError, EOFError) as error:
        cause = str(error).partition(":\n")[0]
        raise UsageError(f"{file} is not a whole packed run ({cause}). Make one with `avo pack`.") from error
    return content


def unpack(file: Path, name: str | None) -> Place:
    """Runs no code from the file."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files.write(folder, content := read_pack(file))
        packed = read_checkpoint(folder / CHECKPOINT)
        if packed is None:
            raise UsageError(f"The memory in {file} is damaged. Pack the run again.")
        place = Place(home(), name or packed.run)
        place.require_free()
        store = Store(folder)
        if task := catalog.path_of(packed.source):
            roots = (root for root in reversed(task.parents) if f"task/{task.relative_to(root)}" in content)
            source = catalog.moved(packed.source, next(roots, task.parent), place.memory / "task")
            store.record(TaskChanged(source=source, task=packed.task, hours=packed.hours))
        shutil.rmtree(place.draft, ignore_errors=True)
        try:
            Lineage.create(place.draft).unbundle(folder / _BUNDLE)
        except AvoError:
            shutil.rmtree(place.draft)
            raise
        if (folder / "workspace").exists():
            shutil.copytree(folder / "workspace", place.draft, dirs_exist_ok=True)
        store.memory.run = place.name
        store.save()
        place.remember(HERE)
        apart = [_BUNDLE, "workspace", *(path.name for path in folder.iterdir() if path.name.casefold() == ROUTE)]
        shutil.copytree(folder, place.memory, ignore=lambda at, _: apart * (at == scratch), dirs_exist_ok=True)
    place.draft.rename(place.workspace)
    return place
