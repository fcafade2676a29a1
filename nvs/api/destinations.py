"""Where results may be written, and what the user is told when they cannot be."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from nvs.errors import NvsError
from nvs.project.directory import Project
from nvs.project.layout import MANIFEST, PROCESS_FILES, PROCESS_FOLDERS

_PROJECT_INPUTS = (MANIFEST, *PROCESS_FILES, *PROCESS_FOLDERS)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message."""
    try:
        yield
    except OSError as error:
        raise NvsError(f"Cannot write {path}: {error.strerror}. Put that right, or choose another place.") from error


def check_destination(project: Project | None, path: Path, *, is_folder: bool) -> None:
    """Refuse, before the slow work, a place that cannot be written, holds the project's input, or is led astray."""
    with writing(path):
        if project and path.absolute().is_relative_to(root := project.root.absolute()) and path.absolute() != root:
            inside = path.absolute().relative_to(root)
            if inside.parts[0] in ("renders", "exports") and ".." not in inside.parts:
                project.own_path(inside.as_posix())
        target = path.resolve()
        existing = [place for place in (target, *target.parents) if place.exists()]
        for own in [project.root / name for name in _PROJECT_INPUTS] if project else []:
            # By identity and not by name, because some file systems ignore case.
            if own.exists() and any(place.samefile(own) for place in existing):
                raise NvsError(f"Writing to {path} would change the project's own {own.name}. Choose another -o.")
        if target.exists() and target.is_dir() != is_folder:
            raise NvsError(f"{path} is {'a file, not a folder' if is_folder else 'a folder'}. Choose another -o.")
        TemporaryFile(dir=target.parent if target.is_file() else existing[0]).close()
