"""Making a project, or replacing its pictures and cameras, without risk to what is there.

Everything is built in a hidden folder inside the project, and moved into place only when it is complete. What was
finished there outlasts a kill, Ctrl-C or a full disk, for the same work to go on from.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from nvs.errors import NvsError, Setback
from nvs.formats.files import resolved
from nvs.formats.point_ply import write_points
from nvs.formats.transforms import Frame, Transforms, write_transforms
from nvs.project.layout import FORMAT_VERSION, MANIFEST, POINTS, RUN_LOCK, TRANSFORMS, read_manifest
from nvs.project.moving import DRAFT, LOCK, WORK, finish_moving, holds_links, is_moving, move_in, remove_empty
from nvs.project.views import View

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

    def publish(self, views: list[View], points: np.ndarray, colours: np.ndarray, manifest: dict[str, Any]) -> None:
        """Describe the views, whose files lie in `folder`, and move everything into the project."""
        write_points(self.folder / POINTS, points, colours)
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
def drafting(root: Path, work: str, *, force: bool) -> Iterator[Draft]:
    """Reserve `root` for a new project. `work` is a digest of all that the contents of the scratch folder depend on."""
    check_destination(root, force=force)
    existing = next(folder for folder in (root.resolve(), *root.resolve().parents) if folder.exists())
    root.mkdir(parents=True, exist_ok=True)
    lock, draft = FileLock(root / LOCK, timeout=0), Draft(root, root / WORK / work)
    try:
        lock.acquire()
    except Timeout as error:
        raise NvsError(f"Another `nvs process` is writing to {root}. Wait for it to end.") from error
    worth_keeping = False
    try:
        check_destination(root, force=force)  # another may have finished meanwhile
        _prepare(draft)
        yield draft
    except BaseException as error:
        hopeless = isinstance(error, NvsError) and not isinstance(error, Setback)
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


def check_destination(root: Path, *, force: bool) -> None:
    """Raise unless a project may be written to `root`."""
    resolved(root)  # refuses a loop of links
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
        if resolved(path).is_relative_to(root.resolve()):
            try:
                FileLock(path).acquire(blocking=False).lock.release()
            except Timeout as error:
                raise Setback(f"The run '{path.parent.name}' is being trained. Wait for it, or stop it.") from error
