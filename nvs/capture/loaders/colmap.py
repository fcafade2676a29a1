"""This loader finds the model in a COLMAP workspace, and the images that it describes.

A workspace often holds the same names twice, as originals and undistorted, each set with its own model. 3D Gaussian
Splatting's convert.py leaves input/ with distorted/sparse/0, and images/ with sparse/0. COLMAP's dense stage leaves
images/ with sparse/0, and dense/0/images with dense/0/sparse. Pairing them crosswise would go unnoticed.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from nvs.capture.loaders.auxiliary import folder_kind, image_size
from nvs.capture.loaders.listing import Listing, locate
from nvs.capture.loaders.transforms import REDUCED_FOLDERS, name_images, without_repeats
from nvs.capture.shots import Capture, Shot, is_whole_reduction, some_of
from nvs.errors import NvsError
from nvs.formats.cameras.colmap import RIG_FILES, SparseModel, holds_model, model_files, read_model
from nvs.formats.names import fold_name
from nvs.formats.ply import read_points
from nvs.geometry.lens import Lens

REPEATED = "it repeats poses or points that the model's other files give"

_MODEL_FOLDERS = (".", "sparse", "colmap", "colmap/sparse", "distorted/sparse")  # each holds a model, or numbered ones
_IMAGE_FOLDERS = ("images", *REDUCED_FOLDERS, "input")
_SAMPLE = 50  # names, by which a folder of images is sought among all the files


class ImagesNotFound(NvsError):
    """None of the images that a COLMAP model describes is there."""


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A folder that holds images with the names in a model."""

    folder: Path
    count: int
    fits: bool  # whether an image has its camera's size, or that reduced by a whole factor


def find_colmap_models(folder: Path) -> list[list[Path]]:
    """Return the models in each of the usual places that has any."""
    places = [folder / place for place in _MODEL_FOLDERS if (folder / place).is_dir()]
    found = [[place] if holds_model(place) else list(filter(holds_model, _numbered(place))) for place in places]
    return list(filter(None, found))


def workspace_of(model_folder: str) -> str:
    """Return the workspace in whose usual places a model lies. Both are relative paths."""
    parts = model_folder.split("/")
    for is_usual in (str.isdigit, "sparse".__eq__, ("colmap", "distorted").__contains__):
        if parts and is_usual(parts[-1]):
            parts.pop()
    return "/".join(parts)


def read_colmap_scene(folder: Path, listing: Listing) -> Capture:
    """Load the largest model in the first of the usual places below `folder` whose images are there."""
    errors = []
    for place in find_colmap_models(folder):
        models = {model_folder: read_model(model_folder) for model_folder in place}
        largest = max(models, key=lambda model_folder: len(models[model_folder].images))
        try:
            return _read_scene(folder, largest, models[largest], listing)
        except ImagesNotFound as error:
            errors.append(error)
    raise errors[0]


def _numbered(place: Path) -> list[Path]:
    return sorted(filter(Path.is_dir, place.glob("[0-9]*")))


def _read_scene(folder: Path, model_folder: Path, model: SparseModel, listing: Listing) -> Capture:
    if not model.images:
        cause = f"; for the first, {next(iter(model.invalid.values()))}" if model.invalid else ""
        raise NvsError(
            f"The COLMAP model in {model_folder} has no posed pictures{cause}. Give the folder of photos instead."
        )
    pictures = _image_folder(folder, model_folder, model, listing)
    capture = Capture("colmap", points=model.points, colors=model.colors, folder=listing.folder, dataset=folder)
    if not pictures.is_relative_to(folder):
        capture.dataset = pictures.parent if pictures.name in _IMAGE_FOLDERS else pictures
        capture.notes.append(f"The COLMAP model in {model_folder} is paired with the pictures in {pictures}.")
    located = locate(pictures, [_listed(name) for name in (*(image.name for image in model.images), *model.invalid)])
    names = _as_the_model_spells(name_images(capture, pictures, located, pictures))
    for name, cause in model.invalid.items():
        capture.leave_out_invalid(names[_listed(name)], located.paths[_listed(name)], cause)
    for image in model.images:
        name, path = names[_listed(image.name)], located.paths[_listed(image.name)]
        if info := capture.inspect(name, path):
            capture.add_posed(Shot(name, path, info, pose=image.pose), image.lens)
    _add_model_files(capture, model_folder, model)
    return without_repeats(capture, model_folder)


def _add_model_files(capture: Capture, folder: Path, model: SparseModel) -> None:
    cameras, images, points = model_files(folder)
    capture.use(cameras, "lenses")
    capture.use(images, "camera poses")
    if points.is_file():
        capture.use(points, "sparse points")
    if not len(model.points) and (cloud := folder / "points3D.ply").is_file():  # Exporters for splatting write this.
        capture.points, capture.colors = read_points(cloud)
        capture.use(cloud, "sparse points")
    for name in (*RIG_FILES, "points3D.ply"):
        if (folder / name).is_file():
            capture.pass_over(folder / name, REPEATED)
    capture.notes += [f"{shortfall}, so it was edited or is cut short." for shortfall in model.shortfalls.values()]
    if images.name in model.shortfalls:
        capture.unposed_reason = (
            f"{model.shortfalls[images.name]}, and none for this picture; restore that file if it is cut short"
        )


def _listed(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).as_posix()


def _as_the_model_spells(names: dict[str, str]) -> dict[str, str]:
    """Views keep the model's letter case and accents, whatever the disk has made of them."""
    return {listed: listed if fold_name(listed) == fold_name(name) else name for listed, name in names.items()}


def _image_folder(folder: Path, model_folder: Path, model: SparseModel, listing: Listing) -> Path:
    lenses = {_listed(image.name): image.lens for image in model.images}
    names = list(lenses)
    is_pinhole, refused = all(image.lens.is_pinhole for image in model.images), []
    for places, in_order in _places(folder, listing, names[:: len(names) // _SAMPLE + 1]):
        found = [each for place in places if (each := _candidate(place, lenses))]
        refused += [each.folder for each in found if not _may_pair(each, found, model_folder, is_pinhole)]
        found = [each for each in found if each.folder not in refused]
        found = [each for each in found if 2 * each.count >= max(other.count for other in found)]
        if not in_order:
            found = [each for each in found if each.fits] or found
        if len(found) > 1 and not in_order:
            raise NvsError(
                f"The pictures of the COLMAP model in {model_folder} could be those in any of "
                f"{some_of(str(each.folder) for each in found)}. Call the right folder {folder / 'images'}."
            )
        if found:
            return found[0].folder
    if refused:
        raise ImagesNotFound(
            f"The pictures in {refused[0]} have the names in the COLMAP model in {model_folder}, but one of the two "
            "is undistorted and the other is not. Restore the model's own pictures, or give that folder of pictures "
            "instead, and their poses will be estimated."
        )
    example = PurePosixPath(names[0]).name
    raise ImagesNotFound(
        f"Cannot find the COLMAP model's pictures, such as {example}. Put them in {folder / 'images'}."
    )


def _places(folder: Path, listing: Listing, names: list[str]) -> Iterator[tuple[list[Path], bool]]:
    """Yield groups of folders to try, the likeliest first, each with whether its own order is one of preference."""
    yield [*(folder / name for name in _IMAGE_FOLDERS), folder], True
    # The folder may be the model's own, up to three levels below the one that holds images/.
    for parent in folder.parents[:3]:
        if parent.is_relative_to(listing.folder):
            yield [parent / name for name in _IMAGE_FOLDERS], True
    endings = tuple(f"/{name}" for name in names)
    others = {
        path.removesuffix(ending).strip("/")
        for path in (f"/{name}" for name in listing.files)
        if path.endswith(endings)
        for ending in endings
        if path.endswith(ending)
    }
    yield [listing.folder / name for name in sorted(others) if not folder_kind(name)], False
    for parent in Path(os.path.realpath(folder)).parents[:3]:
        yield [parent / name for name in _IMAGE_FOLDERS], True


def _candidate(folder: Path, lenses: dict[str, Lens]) -> _Candidate | None:
    if not folder.is_dir():
        return None
    located = locate(folder, list(lenses))
    if not (found := [name for name in lenses if name in located.found]):
        return None
    size, lens = image_size(located.paths[found[0]]), lenses[found[0]]
    return _Candidate(folder, len(found), size == (0, 0) or is_whole_reduction(size, (lens.width, lens.height)))


def _may_pair(pictures: _Candidate, others: list[_Candidate], model: Path, is_pinhole: bool) -> bool:
    """Return False if the layout shows that only one of the model and these images is undistorted."""
    workspace = pictures.folder.parent
    if pictures.folder.name == "input":
        if model.is_relative_to(workspace / "distorted") or not is_pinhole:
            return True
        return pictures.fits and not find_colmap_models(workspace / "distorted")
    route = model.relative_to(workspace).parts if model.is_relative_to(workspace) else ()
    if pictures.folder.name in _IMAGE_FOLDERS and {"distorted", "dense", "undistorted"} & set(route):
        return pictures.fits and not find_colmap_models(workspace / "sparse")
    return pictures.fits or is_pinhole or not any(each.folder.name == "input" and each.fits for each in others)
