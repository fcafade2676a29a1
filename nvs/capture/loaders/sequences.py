"""These loaders read one clip of RealEstate10K or one sequence of CO3D, for `nvs process` and for pretraining."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nvs.capture.loaders.auxiliary import UNUSED_MASK
from nvs.capture.shots import Capture, Shot, check_image_count
from nvs.errors import NvsError
from nvs.formats.cameras.co3d import ANNOTATIONS, Co3dFrame, read_many_view_splits, read_sequences
from nvs.formats.cameras.realestate10k import DEPTH_BOUNDS, frames_folder, read_clip
from nvs.formats.cameras.transforms import Split
from nvs.formats.images.photos import SUFFIXES
from nvs.formats.names import natural_order


def read_realestate_scene(cameras_path: Path, source: Path) -> Capture:
    """Frames are named by their timestamps, or else are as many as the cameras and in their order."""
    frames, folder = read_clip(cameras_path), frames_folder(cameras_path) or cameras_path.parent
    check_image_count(len(frames))
    pictures = [path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES]
    pictures.sort(key=lambda path: natural_order(path.name))
    named = {int(path.stem): path for path in pictures if path.stem.isdecimal()}
    # Frames that are counted from 0 are not named by time, although a clip may start at time 0.
    if sum(frame.timestamp in named for frame in frames) < 2:
        if len(pictures) != len(frames):
            raise NvsError(
                f"{cameras_path} has {len(frames)} cameras, and {folder} has {len(pictures)} pictures. Put the clip's "
                f"frames in {cameras_path.with_suffix('')}, named by timestamp, such as {frames[0].timestamp}.jpg."
            )
        named = {frame.timestamp: path for frame, path in zip(frames, pictures, strict=True)}
    capture = Capture("realestate10k", folder=source, dataset=cameras_path.parent)
    capture.use(cameras_path, "camera poses and lenses")
    for frame in frames:
        path = named.get(frame.timestamp, folder / f"{frame.timestamp}.jpg")
        if info := capture.inspect(path.name, path):
            shot = Shot(path.name, path, info, pose=frame.pose, depth_bounds=DEPTH_BOUNDS)
            capture.add_posed(shot, frame.lens.resized(info.width, info.height))
    return capture


def read_co3d_scene(folder: Path, source: Path) -> Capture:
    """A sequence that one of the many-view set lists names gets that list's split."""
    annotations = folder.parent / ANNOTATIONS
    if not (frames := read_sequences(annotations).get(folder.name)):
        raise NvsError(f"{annotations} has no cameras for {folder.name}. Give its images/ to have poses estimated.")
    splits = read_many_view_splits(folder.parent).get(folder.name, {})
    capture = co3d_capture(folder.parent, frames, splits, source)
    capture.dataset = folder
    capture.use(annotations, "camera poses and lenses")
    return capture


def co3d_capture(category: Path, frames: Sequence[Co3dFrame], splits: Mapping[int, Split], source: Path) -> Capture:
    """The masks of the foreground become object masks."""
    check_image_count(len(frames))
    capture = Capture("co3d", folder=source)
    for frame in frames:
        path, mask = category / frame.image, None if frame.mask is None else category / frame.mask
        if mask is not None and not mask.is_file():
            capture.leave_out(path.name, path, "its mask is missing; restore it")
            continue
        if mask is not None:
            capture.pass_over(mask, UNUSED_MASK)  # This is undone if its shot is used.
        rotation = frame.pose[:3, :3]
        if not (np.isfinite(frame.pose).all() and np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01)):
            capture.leave_out_invalid(path.name, path, "its pose is not rigid")
        elif info := capture.inspect(path.name, path):
            shot = Shot(path.name, path, info, pose=frame.pose, object_mask=mask, split=splits.get(frame.number))
            capture.add_posed(shot, frame.lens)
    return capture
