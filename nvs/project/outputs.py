"""This module writes results. Unless forced, nvs replaces only a file that it wrote and that nobody has changed.

Before a file takes its place, a fingerprint of its name and content is appended to a record in the project and to one
in the user's state folder. A file is nvs's own while its fingerprint is in either. The records hold no names or paths,
so they give nothing away and stay true when files are moved. Nothing is ever removed from them, so a kill at any
moment leaves both the old file and the new one recognised.
"""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from nvs.errors import NvsError
from nvs.formats import files
from nvs.formats.names import fold_name

RECORD = ".nvs-written"

_LOCK_SECONDS = 60


class OutputExistsError(NvsError):
    """Writing would replace a file that nvs did not write, or that has been changed since."""


@dataclass(frozen=True)
class Outputs:
    """These are the files that one command writes together."""

    folder: Path
    files: Sequence[Path]  # in `folder` or below it; the main one comes first
    project_root: Path | None
    force: bool = False
    stale: Sequence[Path] = ()  # an earlier output's files that the new one makes obsolete
    otherwise: str = "choose another -o"  # how the user can have them written elsewhere, if that is possible

    def in_the_way(self) -> list[Path]:
        """Return the files that only `force` would replace or remove."""
        recorded = set().union(*map(_read_record, self._records()))
        return [path for path in dict.fromkeys([*self.files, *self.stale]) if not _is_replaceable(path, recorded)]

    def check(self) -> None:
        """Raise OutputExistsError unless every file may be replaced or removed. Call it before the slow work."""
        if not self.force and (foreign := self.in_the_way()):
            more = f" The same goes for {len(foreign) - 1} more." if len(foreign) > 1 else ""
            otherwise = f"{self.otherwise}, " if self.otherwise else ""
            raise OutputExistsError(
                f"{foreign[0]} is in the way: nvs did not write it, has no record of it, or it has been changed since."
                f"{more} Move it, {otherwise}or replace it with --force."
            )

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield a hidden folder that stands for `folder`. If the block succeeds, the files move from there into place.

        If by then they cannot, they are kept under another name, which the ReplaceError error gives.
        """
        target = files.real_path(self.folder)
        existing = files.existing_ancestor(target)
        self._clean_project()
        try:
            with files.staging_folder(self.folder) as staged:
                try:
                    yield staged
                except NvsError as error:  # a writer's message should name the file that the user asked for
                    error.args = (str(error).replace(f"{staged}{os.sep}", str(self.folder / "_")[:-1]),)
                    raise
                self._move_in(staged)
        finally:
            files.remove_empty(target, existing)

    def _move_in(self, staged: Path) -> None:
        finished = {path: staged / path.relative_to(self.folder) for path in self.files}
        fingerprints = set(map(_fingerprint, finished.values()))
        path = self.files[0]
        with _output_lock():
            try:
                self.check()  # a file may have been put there, or edited, during the slow work
                self._record(fingerprints)
                for path in set(self.stale) - set(self.files):
                    path.unlink(missing_ok=True)
                for path, new in finished.items():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    files.replace_with_retries(new, path)
            except (OutputExistsError, PermissionError) as error:
                cause = files.describe_replace_error(path, error) if isinstance(error, OSError) else error
                kept = files.keep_beside(staged, self.folder / self.files[0].name)
                raise files.ReplaceError(f"{cause} The new files are kept in {kept}.", kept) from error

    def _records(self) -> list[Path]:
        """Return the records' paths. The last lies beside the files, and is written only if no other can be."""
        records = [folder / RECORD for folder in (self.project_root, _state_folder(), self.folder) if folder]
        return list(filter(_is_plain_or_absent, records))

    def _record(self, fingerprints: set[bytes]) -> None:
        """Failing to record never fails the command: it only means that replacing these files will take --force."""
        recorded = False
        for record in self._records():
            if recorded and record.parent == self.folder:
                continue
            with suppress(OSError):
                if new := fingerprints - _read_record(record):
                    with record.open("ab") as file:
                        # The line break comes first, so that an entry cut short by a kill spoils no other.
                        file.write(b"".join(b"\n" + each for each in sorted(new)))
                        file.flush()
                        os.fsync(file.fileno())
                recorded = True

    def _clean_project(self) -> None:
        """Remove what killed commands left anywhere that a project's results go."""
        if (root := self.project_root) is None:
            return
        for pattern in ("", "paths/", "exports/", "renders/", "renders/*/", "runs/", "runs/*/"):
            for folder in {leftover.parent for leftover in root.glob(f"{pattern}.partial-*")}:
                if files.real_path(folder).is_relative_to(files.real_path(root)):
                    files.remove_abandoned(folder)


def _is_replaceable(path: Path, recorded: set[bytes]) -> bool:
    """An empty file, such as tempfile makes, holds nothing to lose. nvs makes no links."""
    try:
        status = path.lstat()
        return stat.S_ISREG(status.st_mode) and (not status.st_size or _fingerprint(path) in recorded)
    except FileNotFoundError:
        return True
    except PermissionError:
        return False


def _is_plain_or_absent(record: Path) -> bool:
    """A project may have come from anyone, with a link or a pipe in the record's place."""
    try:
        return stat.S_ISREG(record.lstat().st_mode)
    except OSError:
        return True


def _fingerprint(path: Path) -> bytes:
    """Hash the name and the content, so that a renamed copy is the user's. Some disks change a name's spelling."""
    return hashlib.sha256(ascii([fold_name(path.name), files.file_digest(path)]).encode()).hexdigest()[:32].encode()


def _read_record(record: Path) -> set[bytes]:
    try:
        return set(record.read_bytes().split())
    except OSError:
        return set()


def _state_folder() -> Path | None:
    """Return the folder that the XDG base directory specification names, or None for a user without a home."""
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "nvs")
    except RuntimeError:
        return None


@contextmanager
def _output_lock() -> Iterator[None]:
    """Keep two commands from moving files in at once, which could pair a mesh with the other's texture."""
    with ExitStack() as stack:
        if folder := _state_folder():
            with suppress(OSError, NotImplementedError):
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / f"{RECORD}.lock", timeout=_LOCK_SECONDS))
        yield
