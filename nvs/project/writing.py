"""Making a project, or replacing its pictures and cameras, without risk to what is there.

Everything is built in a hidden folder inside the project, and moved into place only when it is complete.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from nvs.errors import NvsError
from nvs.formats.files import write_json
from nvs.formats.point_ply import write_points
from nvs.formats.transforms import Frame, Transforms, write_transforms
from nvs.project.directory import FORMAT_VERSION, MANIFEST, POINTS, TRANSFORMS, path_within, read_manifest
from nvs.project.views import View

PROCESS_FOLDERS = ("images", "masks", "colmap")
_WORK, _LOCK = ".process", ".process.lock"


@dataclass(frozen=True)
class Draft:
    """A project in the making."""

    root: Path

    @property
    def folder(self) -> Path:
        """Laid out like the project: put images/, masks/ and colmap/ here."""
        return self.root / _WORK / "new"

    @property
    def scratch(self) -> Path:
        return self.root / _WORK / "scratch"

    def publish(self, views: list[View], points: np.ndarray, colours: np.ndarray, manifest: dict[str, Any]) -> None:
        """Describe the views, whose files lie in `folder`, and move everything into the project."""
        write_points(self.folder / POINTS, points, colours)
        frames = [self._frame(view) for view in views]
        write_transforms(self.folder / TRANSFORMS, Transforms(frames, POINTS if len(points) else None))
        files = sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())
        self._move_in(files, {"format": FORMAT_VERSION, **manifest, "files": files})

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
        )

    def _move_in(self, files: list[str], manifest: dict[str, Any]) -> None:
        root, manifest_path = self.root, self.root / MANIFEST
        written = _written_files(root)
        if written is None:  # no record: replace what is in the way, and leave the rest
            written = files
        written = [name for name in sorted(set(written)) if _is_process_file(root, name) and (root / name).is_file()]
        for name in files:
            if not _is_process_file(root, name):
                raise NvsError(f"{root / name} leads out of the project through a link. Remove the link.")
        moves = [(root / name, root / _WORK / "old" / name) for name in written]
        moves += [(self.folder / name, root / name) for name in files]
        previous = root / _WORK / MANIFEST  # undoing is then all renames, and works on a full disk
        if manifest_path.exists():
            shutil.copyfile(manifest_path, previous)
        begun: list[tuple[Path, Path]] = []
        try:
            # Should the process be killed among the moves, this tells the next one which files are its to replace.
            write_json(manifest_path, {"format": FORMAT_VERSION, "unfinished": True, "files": [*written, *files]})
            for origin, target in moves:
                if target.exists():
                    raise NvsError(f"{target} is in the way, and nvs did not write it. Move it out of the project.")
                target.parent.mkdir(parents=True, exist_ok=True)
                begun.append((origin, target))
                origin.rename(target)
            write_json(manifest_path, manifest)
        except BaseException:
            for origin, target in reversed(begun):
                if target.exists():
                    target.rename(origin)
            if previous.exists():
                previous.replace(manifest_path)
            else:
                manifest_path.unlink(missing_ok=True)
            raise
        finally:
            for folder in {root / parent for name in [*written, *files] for parent in Path(name).parents[:-1]}:
                _remove_empty(folder, root)


@contextmanager
def drafting(root: Path, *, force: bool) -> Iterator[Draft]:
    """Reserve `root` for a new project. Unless the block publishes its draft, `root` stays as it was."""
    check_destination(root, force=force)
    existing = next(folder for folder in (root.resolve(), *root.resolve().parents) if folder.exists())
    root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(root / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise NvsError(f"Another `nvs process` is writing to {root}. Wait for it to end.") from error
    try:
        check_destination(root, force=force)  # another may have finished meanwhile
        shutil.rmtree(root / _WORK, ignore_errors=True)  # left by one that was killed
        draft = Draft(root)
        draft.scratch.mkdir(parents=True)
        yield draft
    finally:
        shutil.rmtree(root / _WORK, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            (root / _LOCK).unlink()
        _remove_empty(root.resolve(), existing)


def check_destination(root: Path, *, force: bool) -> None:
    """Raise unless a project may be written to `root`."""
    if (root / MANIFEST).is_file():
        if not (read_manifest(root) or {}).get("unfinished") and not force:
            raise NvsError(
                f"The project {root} exists already. Choose another folder with --project, or replace its pictures "
                "and cameras with --force, which keeps its runs, renders and exports."
            )
    elif root.exists() and (not root.is_dir() or any(not entry.name.startswith(".") for entry in root.iterdir())):
        raise NvsError(f"{root} is neither a project nor an empty folder. Choose another folder with --project.")


def _written_files(root: Path) -> list[str] | None:
    files = (read_manifest(root) or {}).get("files")
    return files if isinstance(files, list) and all(isinstance(name, str) for name in files) else None


def _is_process_file(root: Path, name: str) -> bool:
    """Whether `process` could have written this. nvs.json is not trusted to name the files to delete."""
    try:
        path_within(root, name)
    except ValueError:
        return False
    return name in (TRANSFORMS, POINTS) or name.partition("/")[0] in PROCESS_FOLDERS


def _remove_empty(folder: Path, keep: Path) -> None:
    """Remove `folder` and its parents below `keep`, for as long as they are empty."""
    with suppress(OSError):
        while folder != keep:
            folder.rmdir()
            folder = folder.parent
