"""This module makes a project, or replaces its images and cameras, without risk to what is already there.

The new project is built as a draft in a hidden folder, where finished stages outlast a kill, Ctrl-C or a full disk.
Marking the manifest as unfinished commits to moving the draft into place. From then on nothing is undone, and every
step can be repeated, so the next command can complete the move.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from nvs import progress
from nvs.errors import NvsError, RetryableError
from nvs.formats.cameras.transforms import Frame, Transforms, write_transforms
from nvs.formats.files import (
    existing_ancestor,
    file_digest,
    free_path,
    read_json,
    real_path,
    remove_empty,
    replace_with_retries,
    write_json,
)
from nvs.formats.ply import write_points
from nvs.project import layout
from nvs.project.layout import MANIFEST, path_within, read_manifest
from nvs.project.views import View

_WORK, _LOCK = ".process", ".process.lock"
_DRAFT = f"{_WORK}/new"  # laid out like the project
_OUTGOING = f"{_WORK}/outgoing.json"  # the files that are still to be removed
_MARK = "made by nvs process"  # an empty file of this name shows that the work folder is nvs's own


@dataclass(frozen=True)
class Draft:
    """This is a project that is still being built."""

    root: Path
    scratch: Path  # it may hold the finished stages of an earlier try at the same work

    @property
    def folder(self) -> Path:
        """This folder is laid out like the project, and takes images/, masks/ and colmap/."""
        return self.root / _DRAFT

    def publish(self, views: list[View], points: np.ndarray, colors: np.ndarray, manifest: dict[str, Any]) -> None:
        """Describe the views, whose files lie in `folder`, and move everything into the project."""
        write_points(self.folder / layout.POINTS, points, colors)
        frames = [self._frame(view) for view in views]
        write_transforms(self.folder / layout.TRANSFORMS, Transforms(frames, layout.POINTS if len(points) else None))
        files = sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())
        _check_no_training(self.root)
        _move_in(self.root, {"format": layout.FORMAT_VERSION, **manifest, "files": files})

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
            exposure_value=view.exposure_value,
            depth_path=view.depth_path.relative_to(self.folder).as_posix() if view.depth_path else None,
            velocity=view.velocity,
        )


@contextmanager
def open_draft(root: Path, work: str, *, force: bool) -> Iterator[Draft]:
    """Reserve `root` for a new project. `work` is a digest of all that the contents of the scratch folder depend on."""
    check_project_destination(root, force=force)
    existing = existing_ancestor(root.resolve())
    root.mkdir(parents=True, exist_ok=True)
    lock, draft = FileLock(root / _LOCK, timeout=0), Draft(root, root / _WORK / work)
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
        is_final = isinstance(error, NvsError) and not isinstance(error, RetryableError)
        worth_keeping = not is_final and any(draft.scratch.glob("*"))
        raise
    finally:
        with suppress(OSError):
            if worth_keeping and not is_moving(root):
                shutil.rmtree(draft.folder)
            elif not is_moving(root) and not (root / _WORK).is_symlink() and (root / _WORK / _MARK).exists():
                _remove_work_folder(root / _WORK)
        lock.release()
        with suppress(OSError):
            (root / _LOCK).unlink()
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
    elif (root / _WORK).exists() and not (root / _WORK / _MARK).exists() and any((root / _WORK).glob("*")):
        raise NvsError(f"{root / _WORK} is in the way, and nvs did not write it. Choose another folder with --project.")


def is_moving(root: Path) -> bool:
    """Tell whether a move has begun, and everything needed to finish it is there."""
    unfinished = (read_manifest(root) or {}).get("unfinished")
    return bool(unfinished) and (root / _DRAFT / MANIFEST).is_file() and not _has_links(root / _WORK)


def finish_abandoned_move(root: Path) -> None:
    """Complete a move whose process was killed. If that process is still running, wait a little for it."""
    with suppress(OSError), FileLock(root / _LOCK, timeout=5):
        if is_moving(root):
            _finish_move(root)
            shutil.rmtree(root / _WORK)


def _move_in(root: Path, manifest: dict[str, Any]) -> None:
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
    digests = {name: file_digest(root / _DRAFT / name) for name in files}
    if isinstance(written := earlier.get("digests"), dict):
        known = [name for name in outgoing if name in written and (root / name).is_file()]
        edited = [name for name in known if file_digest(root / name) not in (written[name], digests.get(name))]
        _back_up_edits(root, edited)
    write_json(root / _OUTGOING, outgoing)
    write_json(root / _DRAFT / MANIFEST, manifest | {"digests": digests})
    write_json(root / MANIFEST, {"format": layout.FORMAT_VERSION, "unfinished": True, "files": [*outgoing, *files]})
    _finish_move(root)


def _finish_move(root: Path) -> None:
    """Remove the outgoing files, and move the draft's into place. The caller holds the lock."""
    if (root / _OUTGOING).exists():
        outgoing = read_json(root / _OUTGOING)
        for name in outgoing if isinstance(outgoing, list) else []:
            if _is_process_file(root, name) and not (root / name).is_dir():
                (root / name).unlink(missing_ok=True)
                remove_empty((root / name).parent, root)
        (root / _OUTGOING).unlink()
    for path in sorted((root / _DRAFT).rglob("*")):
        if path.is_file() and _is_process_file(root, name := path.relative_to(root / _DRAFT).as_posix()):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            replace_with_retries(path, root / name)
    replace_with_retries(root / _DRAFT / MANIFEST, root / MANIFEST)


def _has_links(folder: Path) -> bool:
    """nvs makes no links, so any here came with someone else's project, and may lead anywhere."""
    return folder.is_symlink() or any(path.is_symlink() for path in folder.rglob("*"))


def _back_up_edits(root: Path, edited: list[str]) -> None:
    """Copy files that the user has edited, such as a painted mask, into a new folder edited-N.

    Replacing a project always takes --force, so that option does not show that the user means to lose them. They are
    copied and not moved, so that the project is still whole if the process is killed here.
    """
    if not edited:
        return
    folder = free_path(root, "edited")
    for name in edited:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / name, folder / name)
    more = f" and {len(edited) - 1} more" if len(edited) > 1 else ""
    progress.note(f"The new project does not use the changes made to {edited[0]}{more}. They are kept in {folder}.")


def _identity(path: Path) -> tuple[int, int]:
    """Identify a file by its inode and not its name, because some file systems ignore case."""
    status = path.lstat()
    return status.st_dev, status.st_ino


def _is_process_file(root: Path, name: object) -> bool:
    """Tell whether `process` could have written this. nvs.json is not trusted to name what to delete."""
    if not isinstance(name, str):
        return False
    try:
        path_within(root, name)
    except ValueError:
        return False
    folder, _, rest = name.partition("/")
    # The folders that lead to it must be what they are called: a link could lead to the project's runs.
    direct = (root / name).parent.resolve() == (root.resolve() / name).parent
    return direct and (name in layout.PROCESS_FILES or (folder in layout.PROCESS_FOLDERS and bool(rest)))


def _prepare(draft: Draft) -> None:
    """Leave nothing of an earlier try but its scratch folder, and that only if it was for the same work."""
    work = draft.root / _WORK
    if is_moving(draft.root):
        _finish_move(draft.root)
    for leftover in draft.root.glob(".partial-*.json") if (work / _MARK).exists() else ():  # half a manifest
        leftover.unlink()
    if work.is_symlink():
        work.unlink()
    if work.exists() and (_has_links(work) or not draft.scratch.is_dir()):
        _remove_work_folder(work)
    work.mkdir(exist_ok=True)
    (work / _MARK).touch()
    shutil.rmtree(draft.folder, ignore_errors=True)
    draft.scratch.mkdir(exist_ok=True)


def _remove_work_folder(work: Path) -> None:
    """The marker file goes last, so that after a kill the rest is still recognised as nvs's own."""
    for entry in sorted(work.iterdir(), key=lambda entry: entry.name == _MARK):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    work.rmdir()


def _check_no_training(root: Path) -> None:
    """Refuse while a run is training, since it would go on to pair the new photos with the old poses."""
    for path in root.glob(f"runs/*/{layout.RUN_LOCK}"):
        if real_path(path).is_relative_to(root.resolve()):
            try:
                FileLock(path).acquire(blocking=False).lock.release()
            except Timeout as error:
                raise RetryableError(
                    f"The run '{path.parent.name}' is being trained. Wait for it, or stop it."
                ) from error
