"""Moving a finished draft into its project, in steps that whoever comes next can complete.

Marking the manifest as unfinished commits to the move. From then on nothing is undone, and every step can be repeated.

Making a project, or replacing its pictures and cameras, without risk to what is there.

Everything is built in a hidden folder inside the project, and moved into place only when it is complete. What was
finished there outlasts a kill, Ctrl-C or a full disk, for the same work to go on from.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from nvs import progress
from nvs.errors import NvsError, RetryableError
from nvs.formats.cameras.transforms import Frame, Transforms, write_transforms
from nvs.formats.files import file_digest, read_json, real_path, replace_with_retries, write_json
from nvs.formats.ply import write_points
from nvs.project.layout import (
    FORMAT_VERSION,
    MANIFEST,
    POINTS,
    PROCESS_FILES,
    PROCESS_FOLDERS,
    RUN_LOCK,
    TRANSFORMS,
    path_within,
    read_manifest,
)
from nvs.project.views import View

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
            raise RetryableError(f"{root / name} leads out of the project through a link. Remove the link.")
        blockers = [root / name, *(root / parent for parent in Path(name).parents if not (root / parent).is_dir())]
        if theirs := [path for path in blockers if path.exists() and _identity(path) not in identities]:
            raise RetryableError(f"{theirs[0]} is in the way, and nvs did not write it. Move it out of the project.")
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
            replace_with_retries(path, root / name)
    replace_with_retries(root / DRAFT / MANIFEST, root / MANIFEST)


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


_MARK = "made by nvs process"


@dataclass(frozen=True)
class Draft:
    """A project in the making."""

    root: Path
    scratch: Path  # it may hold the finished stages of an earlier try at the same work

    @property
    def folder(self) -> Path:
        """Laid out like the project: put images/, masks/ and colmap/ here."""
        return self.root / DRAFT

    def publish(self, views: list[View], points: np.ndarray, colors: np.ndarray, manifest: dict[str, Any]) -> None:
        """Describe the views, whose files lie in `folder`, and move everything into the project."""
        write_points(self.folder / POINTS, points, colors)
        frames = [self._frame(view) for view in views]
        write_transforms(self.folder / TRANSFORMS, Transforms(frames, POINTS if len(points) else None))
        files = sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())
        _check_no_training(self.root)
        move_in(self.root, {"format": FORMAT_VERSION, **manifest, "files": files})

    def _frame(self, view: View) -> Frame:
        camera = view.camera
        size = {"w": camera.width, "h": camera.height}
        return Frame(
            view.picture_path.relative_to(self.folder).as_posix(),
            camera.pose,
            {**size, "fl_x": camera.fx, "fl_y": camera.fy, "cx": camera.cx, "cy": camera.cy},
            mask_path=view.mask_path.relative_to(self.folder).as_posix() if view.mask_path else None,
            split=view.split,
            time=view.time,
            depth_bounds=view.depth_bounds,
            panorama=view.panorama,
        )


@contextmanager
def open_draft(root: Path, work: str, *, force: bool) -> Iterator[Draft]:
    """Reserve `root` for a new project. `work` is a digest of all that the contents of the scratch folder depend on."""
    check_project_destination(root, force=force)
    existing = next(folder for folder in (root.resolve(), *root.resolve().parents) if folder.exists())
    root.mkdir(parents=True, exist_ok=True)
    lock, draft = FileLock(root / LOCK, timeout=0), Draft(root, root / WORK / work)
    try:
        lock.acquire()
    except Timeout as error:
        raise NvsError(f"Another `nvs process` is writing to {root}. Wait for it to end.") from error
    worth_keeping = False
    try:
        check_project_destination(root, force=force)  # another may have finished meanwhile
        _prepare(draft)
        yield draft
    except BaseException as error:
        hopeless = isinstance(error, NvsError) and not isinstance(error, RetryableError)
        worth_keeping = not hopeless and any(draft.scratch.glob("*"))
        raise
    finally:
        with suppress(OSError):
            if worth_keeping and not is_moving(root):
                shutil.rmtree(draft.folder)
            elif not is_moving(root) and not (root / WORK).is_symlink() and (root / WORK / _MARK).exists():
                _empty(root / WORK)
        lock.release()
        with suppress(OSError):
            (root / LOCK).unlink()
        remove_empty(root.resolve(), existing)


def check_project_destination(root: Path, *, force: bool) -> None:
    """Raise unless a project may be written to `root`."""
    real_path(root)  # refuses a loop of links
    if (root / MANIFEST).is_file():
        if not (read_manifest(root) or {}).get("unfinished") and not force:
            raise NvsError(
                f"The project {root} exists already. Choose another folder with --project, or replace its pictures "
                "and cameras with --force, which keeps its runs, renders and exports."
            )
        _check_no_training(root)
    elif root.exists() and (not root.is_dir() or any(not entry.name.startswith(".") for entry in root.iterdir())):
        raise NvsError(f"{root} is neither a project nor an empty folder. Choose another folder with --project.")
    elif (root / WORK).exists() and not (root / WORK / _MARK).exists() and any((root / WORK).glob("*")):
        raise NvsError(f"{root / WORK} is in the way, and nvs did not write it. Choose another folder with --project.")


def _prepare(draft: Draft) -> None:
    """Leave nothing of an earlier try but its scratch folder, and that only if it was for the same work."""
    work = draft.root / WORK
    if is_moving(draft.root):
        finish_moving(draft.root)
    for leftover in draft.root.glob(".partial-*.json") if (work / _MARK).exists() else ():  # half a manifest
        leftover.unlink()
    if work.is_symlink():
        work.unlink()
    if work.exists() and (holds_links(work) or not draft.scratch.is_dir()):
        _empty(work)
    work.mkdir(exist_ok=True)
    (work / _MARK).touch()
    shutil.rmtree(draft.folder, ignore_errors=True)
    draft.scratch.mkdir(exist_ok=True)


def _empty(work: Path) -> None:
    """The mark goes last, so that after a kill the rest is still known for what it is."""
    for entry in sorted(work.iterdir(), key=lambda entry: entry.name == _MARK):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    work.rmdir()


def _check_no_training(root: Path) -> None:
    """A run reads its photos as it goes, and would pair the new ones with the old poses."""
    for path in root.glob(f"runs/*/{RUN_LOCK}"):
        if real_path(path).is_relative_to(root.resolve()):
            try:
                FileLock(path).acquire(blocking=False).lock.release()
            except Timeout as error:
                raise RetryableError(
                    f"The run '{path.parent.name}' is being trained. Wait for it, or stop it."
                ) from error
