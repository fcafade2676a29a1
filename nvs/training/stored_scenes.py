"""Pretraining on scenes that are on disk: projects, clips of RealEstate10K, and sequences of CO3D.

Datasets are read where they lie. A scene is opened when its turn comes, and only the photos of its example are decoded.
The datasets' loaders are imported late, since they need packages that a bare GPU machine lacks.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from PIL import Image

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.cameras.co3d import (
    ANNOTATIONS,
    Co3dFrame,
    is_co3d_sequence,
    read_many_view_splits,
    read_sequences,
    read_set_list,
)
from nvs.formats.cameras.realestate10k import frames_folder, is_clip_file
from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.models.base import WHITE
from nvs.models.feed_forward.model import BoundedScene, scale_to_fit
from nvs.models.feed_forward.scenes import PosedImage, SceneSupply
from nvs.models.image_based.rig import CameraRig, SceneExtent
from nvs.models.method import TrainingSet
from nvs.project.directory import open_project
from nvs.project.layout import MANIFEST
from nvs.project.photos import PhotoCache
from nvs.project.runs import views_to_train_on
from nvs.project.views import View

if TYPE_CHECKING:
    from nvs.capture.shots import Capture

_MIN_PHOTOS = 3  # two sources and a target
_OPEN_SCENES, _CACHE_BYTES = 32, 2**25  # so many scenes stay open, each with so many bytes of photos
_OBJECT_BOUNDS = 0.4, 1.6  # times the depth of the point that the cameras look at
_TRAINING_LISTS = "set_lists/set_lists_fewview_train.json", "set_lists/set_lists_fewview_dev.json", "set_lists.json"
_CPU = torch.device("cpu")

_Item = TypeVar("_Item")
_Contents = tuple[list[View], BoundedScene]
_Entry = tuple[Path, Callable[[], _Contents]]


@dataclass(frozen=True, eq=False)
class _StoredScene(BoundedScene):
    photos: PhotoCache
    scale: float

    def image(self, index: int) -> PosedImage:
        photo = self.photos.get(index, self.scale)
        return PosedImage.from_pixels(photo.camera, photo.pixels, self.bounds(photo.camera), photo.mask)


@dataclass(frozen=True, eq=False)
class _DatasetView(View):
    """A dataset keeps a picture's alpha in a file of its own."""

    alpha_path: Path | None = None
    owner, remedy = "dataset", "Restore it or remove it, and run the command again with --resume."

    def read_picture(self) -> np.ndarray:
        if self.alpha_path is None:
            return super().read_picture()
        with self._open(self.alpha_path, any_size=True) as image:
            alpha = image.convert("L").resize((self.camera.width, self.camera.height), Image.Resampling.BILINEAR)
        return np.dstack([super().read_picture()[..., :3], np.array(alpha)])

    def read_reduced(self, width: int, height: int) -> None:
        return None


def stored_scenes(paths: Sequence[Path], seed: int, max_size: int) -> SceneSupply:
    """Visit all scenes at `paths` in a new order each epoch. One that cannot be used gives its turn to the next."""
    entries: list[_Entry] = []
    for path in progress.track("Listing the scenes", paths):
        if not (found := list(_find(path))):
            raise NvsError(
                f"{path} {'has no scene to train on' if path.exists() else 'does not exist'}. Give projects, CO3D or "
                "a part of it, RealEstate10K's camera files beside their folders of frames, or a folder of these."
            )
        entries += found
    progress.note(f"Found {len(entries):,} stored scene{'s' * (len(entries) > 1)}.")
    faults: dict[int, str] = {}

    @lru_cache(_OPEN_SCENES)
    def opened(index: int) -> _StoredScene:
        views, bounded = entries[index][1]()
        scale = scale_to_fit(views, max_size)
        return _StoredScene(bounded.extent, bounded.stated_bounds, PhotoCache(views, _CPU, _CACHE_BYTES), scale)

    @lru_cache(2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, 2, epoch]).permutation(len(entries))

    def supply(number: int) -> _StoredScene:
        epoch, turn = divmod(number, len(entries))
        for offset in range(len(entries)):
            if (index := int(order(epoch)[(turn + offset) % len(entries)])) not in faults:
                try:
                    return opened(index)
                except NvsError as error:
                    faults[index] = str(error)
                    progress.note(f"Leaving out {entries[index][0]}. {error}")
        raise NvsError(f"None of the stored scenes can be used. {next(iter(faults.values()))}")

    supply(0)
    return supply


def _find(path: Path) -> Iterator[_Entry]:
    """Yield the scenes at or below `path`, in an order that is the same on every machine."""
    if (path / MANIFEST).is_file():
        yield path, cache(partial(_project, path))
    elif (path / ANNOTATIONS).is_file():
        yield from _co3d(path, next((path / name for name in _TRAINING_LISTS if (path / name).is_file()), None))
    elif is_co3d_sequence(path):
        yield from (entry for entry in _co3d(path.parent, None) if entry[0] == path)
    elif path.is_file() and path.name.startswith("set_lists") and path.suffix == ".json":
        yield from _co3d(path.parent.parent if path.parent.name == "set_lists" else path.parent, path)
    elif is_clip_file(path):
        yield path, partial(_clip, path)
    elif path.is_dir():
        # Many of RealEstate10K's videos are gone, so a camera file without frames is no fault.
        clips = [each for each in sorted(path.glob("[!.]*")) if frames_folder(each) and is_clip_file(each)]
        yield from ((each, partial(_clip, each)) for each in clips)
        folders = [] if clips else sorted(path.glob("[!.]*/"))
        is_split = any(folder.name.lower() == "train" for folder in folders)  # as RealEstate10K is published
        for folder in folders:
            if is_split and folder.name.lower() in ("test", "val") and not (folder / MANIFEST).is_file():
                progress.note(f"Leaving out {folder}, which is the dataset's {folder.name} split.")
            elif not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):  # a link back up
                yield from _find(folder)


def _project(root: Path) -> _Contents:
    """The dataset's own test and validation views are never trained on."""
    project = open_project(root)
    if not project.has_poses:
        raise NvsError("It has no poses.")
    views = _enough(views_to_train_on(project, []))
    data = TrainingSet(PhotoCache(views, _CPU, 0), *project.read_points(), project.has_alpha)
    return views, BoundedScene.around(views, SceneExtent.estimate(data, 0))


def _clip(path: Path) -> _Contents:
    from nvs.capture.loaders.sequences import read_realestate_scene

    return _dataset_scene(read_realestate_scene(path, path.parent))


def _co3d(category: Path, set_list: Path | None) -> Iterator[_Entry]:
    """Yield the sequences that are on disk, with only the frames that the set list has for training.

    Without a list, all frames are taken but those that `nvs process` would hold out.
    """
    splits = None if set_list is None else read_set_list(set_list)
    many_view = read_many_view_splits(category) if splits is None else {}
    for name, frames in sorted(read_sequences(category / ANNOTATIONS).items()):
        if splits is None:
            kept = [frame for frame in frames if many_view.get(name, {}).get(frame.number, "train") == "train"]
        else:
            kept = [frame for frame in frames if splits.get((name, frame.number)) == "train"]
        if kept and (category / name).is_dir():
            yield category / name, partial(_sequence, category, kept)


def _sequence(category: Path, frames: list[Co3dFrame]) -> _Contents:
    from nvs.capture.loaders.sequences import co3d_capture

    return _dataset_scene(co3d_capture(category, frames, {}, category))


def _dataset_scene(capture: "Capture") -> _Contents:
    """A dataset has no points. Its depth bounds are those that it states, or else bracket what the cameras look at."""
    cameras = []
    for shot in _enough(capture.shots):
        assert shot.lens is not None and shot.pose is not None
        cameras.append(Camera(*shot.size, shot.lens.fx, shot.lens.fy, shot.lens.cx, shot.lens.cy, shot.pose))
    no_points = np.empty((0, 3))
    depths = typical_depths(cameras, no_points)
    views: list[View] = [
        _DatasetView(
            shot.name, camera, shot.path, depth_bounds=shot.depth_bounds or bounds, alpha_path=shot.object_mask
        )
        for shot, camera, bounds in zip(capture.shots, cameras, np.outer(depths, _OBJECT_BOUNDS).tolist(), strict=True)
    ]
    typical = float(np.median([np.sqrt(np.prod(view.depth_bounds or 0)) for view in views]))
    rig = CameraRig(cameras, typical, WHITE, has_alpha=capture.shots[0].object_mask is not None)
    return views, BoundedScene.around(views, SceneExtent(rig, no_points))


def _enough(photos: list[_Item]) -> list[_Item]:
    if len(photos) < _MIN_PHOTOS:
        raise NvsError(f"It has {len(photos)} usable photos, and a scene needs {_MIN_PHOTOS}.")
    return photos
