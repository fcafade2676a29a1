"""This loader reads LLFF scenes, which have poses_bounds.npy beside images/ or beside reduced copies of it."""

import re
from pathlib import Path

from nvs.capture.shots import Capture, Shot, check_image_count
from nvs.errors import NvsError
from nvs.formats.cameras.llff import POSES_FILE, read_pose_rows
from nvs.formats.images.photos import SUFFIXES

_IMAGE_FOLDER = re.compile(r"images(?:_(?P<factor>\d+)|_(?P<width>\d+)x\d+)?")


def read_llff_scene(folder: Path, source: Path) -> Capture:
    """`source` is the folder from which the report's names start."""
    rows, capture = read_pose_rows(folder / POSES_FILE), Capture("llff", folder=source, dataset=folder)
    check_image_count(len(rows))
    capture.use(folder / POSES_FILE, "camera poses, lenses and depth bounds")
    full_width = next(row.lens.width for row in rows if not isinstance(row, str))
    for row, path in zip(rows, _images(folder, len(rows), full_width, capture.notes), strict=True):
        if isinstance(row, str):
            capture.leave_out_invalid(path.name, path, row)
        elif info := capture.inspect(path.name, path):
            capture.add_posed(Shot(path.name, path, info, pose=row.pose, depth_bounds=row.depth_bounds), row.lens)
    return capture


def _images(source: Path, count: int, full_width: int, notes: list[str]) -> list[Path]:
    """Return the largest set of `count` images. Rows name no files, so one more or fewer would shift the poses."""
    widths = {}
    for folder in sorted(source.iterdir()):
        if (name := _IMAGE_FOLDER.fullmatch(folder.name)) and folder.is_dir():
            widths[folder] = int(name["width"] or 0) or full_width / max(int(name["factor"] or 1), 1)
    mismatches: list[str] = []
    for folder in sorted(widths, key=lambda folder: -widths[folder]):
        # Sorted as plain text, as LLFF does: 10.jpg comes before 2.jpg, and B.jpg before a.jpg.
        names = sorted(path.name for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
        images = [folder / name for name in names if not name.startswith(".")]
        if len(images) == count:
            if mismatches:
                notes.append(f"Using {folder.name}/, since there are {count} poses but {', '.join(mismatches)}.")
            return images
        if images:
            mismatches.append(f"{len(images)} in {folder.name}/")
    if not mismatches:
        raise NvsError(f"{source / POSES_FILE} has no pictures beside it. Put them in {source / 'images'}.")
    raise NvsError(
        f"{source / POSES_FILE} has {count} poses, but the pictures number {', '.join(mismatches)}, so they cannot be "
        "paired. Restore the pictures that were posed, or give their folder instead, and the poses will be estimated."
    )
