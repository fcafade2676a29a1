"""Scenes as IDR and NeuS ship them: cameras.npz beside image/ and mask/."""

from pathlib import Path

from nvs.capture.shots import Capture, Shot
from nvs.errors import NvsError
from nvs.formats.dtu import read_projections
from nvs.formats.names import natural_order
from nvs.formats.pictures import SUFFIXES
from nvs.geometry.lens import Lens


def read_dtu_scene(cameras_path: Path, passed_over: list[Path]) -> Capture:
    """Its masks outline the object, unless the user has named their folder for some other purpose."""
    projections, capture, source = read_projections(cameras_path), Capture("dtu"), cameras_path.parent
    pictures, masks = _listed(source / "image"), _listed(source / "mask")
    if (source / "mask").resolve() in map(Path.resolve, passed_over):
        masks = []
    # They are paired by order alone, so one more or fewer would shift all after it.
    if len(pictures) != len(projections) or len(masks) not in (0, len(pictures)):
        raise NvsError(
            f"{cameras_path} has {len(projections)} cameras, but image/ has {len(pictures)} pictures and mask/ has "
            f"{len(masks)}, so they cannot be paired. Restore them, or give image/ instead to have poses estimated."
        )
    for number, (projection, path) in enumerate(zip(projections, pictures, strict=True)):
        if info := capture.inspect(path.name, path):
            shot = Shot(path.name, path, info, pose=projection.pose, object_mask=masks[number] if masks else None)
            capture.add_posed(
                shot, Lens("PINHOLE", info.width, info.height, *projection.intrinsics), size_is_stated=False
            )
    return capture


def _listed(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES and not path.name.startswith("."))
    return sorted(paths, key=lambda path: natural_order(path.name))
