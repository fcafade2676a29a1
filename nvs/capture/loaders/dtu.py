"""This loader reads DTU scenes as IDR and NeuS ship them, with cameras.npz beside image/ and mask/."""

import os
from pathlib import Path

from nvs.capture.loaders.auxiliary import UNUSED_MASK
from nvs.capture.shots import Capture, Shot, check_image_count
from nvs.errors import NvsError
from nvs.formats.cameras.dtu import read_projections
from nvs.formats.images.photos import SUFFIXES
from nvs.formats.names import natural_order
from nvs.geometry.lens import Lens


def read_dtu_scene(cameras_path: Path, source: Path, reserved: list[Path]) -> Capture:
    """The scene's masks become object masks, unless their folder is `reserved` for another purpose."""
    projections, folder = read_projections(cameras_path), cameras_path.parent
    check_image_count(len(projections))
    capture = Capture("dtu", folder=source, dataset=folder)
    capture.use(cameras_path, "camera poses and lenses")
    pictures, masks = _listed(folder / "image"), _listed(folder / "mask")
    if os.path.realpath(folder / "mask") in map(os.path.realpath, reserved):
        masks = []
    # They are paired by order alone, so one more or fewer would shift all after it.
    if len(pictures) != len(projections) or len(masks) not in (0, len(pictures)):
        raise NvsError(
            f"{cameras_path} has {len(projections)} cameras, but image/ has {len(pictures)} pictures and mask/ has "
            f"{len(masks)}, so they cannot be paired. Restore them, or give image/ instead to have poses estimated."
        )
    for number, (projection, path) in enumerate(zip(projections, pictures, strict=True)):
        if masks:
            capture.pass_over(masks[number], UNUSED_MASK)  # This is undone if its shot is used.
        if isinstance(projection, str):
            capture.leave_out_invalid(path.name, path, projection)
        elif info := capture.inspect(path.name, path):
            shot = Shot(path.name, path, info, pose=projection.pose, object_mask=masks[number] if masks else None)
            lens = Lens("PINHOLE", info.width, info.height, *projection.intrinsics)
            capture.add_posed(shot, lens, size_is_stated=False)
    return capture


def _listed(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES and not path.name.startswith("."))
    return sorted(paths, key=lambda path: natural_order(path.name))
