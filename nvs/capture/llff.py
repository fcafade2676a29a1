"""LLFF scenes: poses_bounds.npy beside images/, or beside reduced copies of it."""

import re
from pathlib import Path

from nvs import progress
from nvs.capture.shots import Capture, Shot
from nvs.errors import NvsError
from nvs.formats.llff import POSES_FILE, read_pose_rows
from nvs.formats.pictures import SUFFIXES

_PICTURE_FOLDER = re.compile(r"images(?:_(?P<factor>\d+)|_(?P<width>\d+)x\d+)?")


def read_llff_scene(source: Path, passed_over: list[Path]) -> Capture:
    """`passed_over` holds the mask folders that the user has named."""
    rows, capture = read_pose_rows(source / POSES_FILE), Capture("llff")
    for row, path in zip(rows, _pictures(source, len(rows), rows[0].lens.width), strict=True):
        if info := capture.inspect(path.name, path):
            capture.add_posed(Shot(path.name, path, info, pose=row.pose, depth_bounds=row.depth_bounds), row.lens)
    # The format has no masks. Some datasets add the subject's outline, and others what is to be removed.
    for folder in (source / "masks", source / "mask"):
        if folder.is_dir() and folder.resolve() not in map(Path.resolve, passed_over):
            progress.note(
                f"The masks in {folder} are not used. If they are white on the subject, give that folder as "
                "--object-masks; if they are black on what is to be ignored, as --masks."
            )
    return capture


def _pictures(source: Path, count: int, full_width: int) -> list[Path]:
    """The largest set of `count` pictures. Rows name no files, so one more or fewer would shift the poses after it."""
    widths = {}
    for folder in sorted(source.iterdir()):
        if (name := _PICTURE_FOLDER.fullmatch(folder.name)) and folder.is_dir():
            widths[folder] = int(name["width"] or 0) or full_width / max(int(name["factor"] or 1), 1)
    mismatches: list[str] = []
    for folder in sorted(widths, key=lambda folder: -widths[folder]):
        # Sorted as plain text, as LLFF does: 10.jpg comes before 2.jpg, and B.jpg before a.jpg.
        names = sorted(path.name for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
        pictures = [folder / name for name in names if not name.startswith(".")]
        if len(pictures) == count:
            if mismatches:
                progress.note(f"Using {folder.name}/, since there are {count} poses but {', '.join(mismatches)}.")
            return pictures
        if pictures:
            mismatches.append(f"{len(pictures)} in {folder.name}/")
    if not mismatches:
        raise NvsError(f"{source / POSES_FILE} has no pictures beside it. Put them in {source / 'images'}.")
    raise NvsError(
        f"{source / POSES_FILE} has {count} poses, but the pictures number {', '.join(mismatches)}, so they cannot be "
        "paired. Restore the pictures that were posed, or give their folder instead, and the poses will be estimated."
    )
