"""Moving a finished draft into its project, in steps that whoever comes next can complete.

Marking the manifest as unfinished commits to the move. From then on nothing is undone, and every step can be repeated.
"""

import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from nvs import progress
from nvs.errors import Setback
from nvs.formats.files import file_digest, read_json, replace_patiently, write_json
from nvs.project.layout import FORMAT_VERSION, MANIFEST, PROCESS_FILES, PROCESS_FOLDERS, path_within, read_manifest

WORK, LOCK = ".process", ".process.lock"
DRAFT = f"{WORK}/new"  # laid out like the project
_OUTGOING = f"{WORK}/outgoing.json"  # the files that are still to be removed


def move_in(root: Path, manifest: dict[str, Any]) -> None:
    """Replace what `process` wrote before by the draft, whose files `manifest` lists. The caller holds the lock."""
    earlier = read_manifest(root) or {}
    files, listed = manifest["files"], earlier.get("files")
    # Without a record, what is in the way is replaced, and the rest is left.
    outgoing = [name for name in (listed if isinstance(listed, list) else files) if _is_process_file(root, name)]
    identities = {_identity(root / name) for name in outgoing if (root / name).is_file()}
    for name in files:
        if not _is_process_file(root, name):
            raise Setback(f"{root / name} leads out of the project through a link. Remove the link.")
        blockers = [root / name, *(root / parent for parent in Path(name).parents if not (root / parent).is_dir())]
        if theirs := [path for path in blockers if path.exists() and _identity(path) not in identities]:
            raise Setback(f"{theirs[0]} is in the way, and nvs did not write it. Move it out of the project.")
    digests = {name: file_digest(root / DRAFT / name) for name in files}
    if isinstance(written := earlier.get("digests"), dict):
        known = [name for name in outgoing if name in written and (root / name).is_file()]
        _keep(root, [name for name in known if file_digest(root / name) not in (written[name], digests.get(name))])
    write_json(root / _OUTGOING, outgoing)
    write_json(root / DRAFT / MANIFEST, manifest | {"digests": digests})
    write_json(root / MANIFEST, {"format": FORMAT_VERSION, "unfinished": True, "files": [*outgoing, *files]})
    finish_moving(root)


def is_moving(root: Path) -> bool:
    """Whether a move has begun, and all that it takes to finish it is there."""
    unfinished = (read_manifest(root) or {}).get("unfinished")
    return bool(unfinished) and (root / DRAFT / MANIFEST).is_file() and not holds_links(root / WORK)


def finish_moving(root: Path) -> None:
    """The caller holds the lock."""
    if (root / _OUTGOING).exists():
        outgoing = read_json(root / _OUTGOING)
        for name in outgoing if isinstance(outgoing, list) else []:
            if _is_process_file(root, name) and not (root / name).is_dir():
                (root / name).unlink(missing_ok=True)
                remove_empty((root / name).parent, root)
        (root / _OUTGOING).unlink()
    for path in sorted((root / DRAFT).rglob("*")):
        if path.is_file() and _is_process_file(root, name := path.relative_to(root / DRAFT).as_posix()):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            replace_patiently(path, root / name)
    replace_patiently(root / DRAFT / MANIFEST, root / MANIFEST)


def finish_abandoned_move(root: Path) -> None:
    """If the process that began one was killed. If it is still at work, this waits for it a little."""
    with suppress(OSError), FileLock(root / LOCK, timeout=5):
        if is_moving(root):
            finish_moving(root)
            shutil.rmtree(root / WORK)


def holds_links(folder: Path) -> bool:
    """nvs makes none, so they came with someone else's project, and may lead anywhere."""
    return folder.is_symlink() or any(path.is_symlink() for path in folder.rglob("*"))


def remove_empty(folder: Path, keep: Path) -> None:
    """Remove `folder` and its parents below `keep`, for as long as they are empty."""
    with suppress(OSError):
        while folder != keep:
            folder.rmdir()
            folder = folder.parent


def _keep(root: Path, edited: list[str]) -> None:
    """Replacing a project always takes --force, so that does not show that the user means to lose a painted mask.

    The files are copied and not moved, so that the project is still whole if the process is killed here.
    """
    if not edited:
        return
    folder = next(each for number in count(1) if not os.path.lexists(each := root / f"edited-{number}"))
    for name in edited:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / name, folder / name)
    more = f" and {len(edited) - 1} more" if len(edited) > 1 else ""
    progress.note(f"The new project does not use the changes made to {edited[0]}{more}. They are kept in {folder}.")


def _identity(path: Path) -> tuple[int, int]:
    """Not the name, because some file systems ignore case."""
    status = path.lstat()
    return status.st_dev, status.st_ino


def _is_process_file(root: Path, name: object) -> bool:
    """Whether `process` could have written this. nvs.json is not trusted to name the files to delete."""
    if not isinstance(name, str):
        return False
    try:
        path_within(root, name)
    except ValueError:
        return False
    folder, _, rest = name.partition("/")
    # The folders that lead to it must be what they are called: a link could lead to the project's runs.
    direct = (root / name).parent.resolve() == (root.resolve() / name).parent
    return direct and (name in PROCESS_FILES or (folder in PROCESS_FOLDERS and bool(rest)))
