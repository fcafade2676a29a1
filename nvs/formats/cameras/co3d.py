"""This module reads the annotations of CO3D (Reizenstein et al. 2021), versions 1 and 2, and its set lists.

A category's folder holds frame_annotations.jgz, and a folder for each sequence. Cameras are PyTorch3D's: a row vector
goes to the camera's frame as X R + T, where x points left, y up and z forward, and the intrinsics are in NDC.
"""

import gzip
import json
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nvs.errors import NvsError
from nvs.formats.cameras.transforms import Split
from nvs.formats.files import read_json
from nvs.geometry.lens import Lens
from nvs.geometry.poses import pose_from_opencv, rigid

ANNOTATIONS = "frame_annotations.jgz"

_TO_OPENCV = np.array([-1.0, -1.0, 1.0])
# Version 1 also keeps the "unseen" frames of its training sequences for scoring.
_SPLITS: dict[str, Split] = {"train": "train", "train_known": "train", "val": "val"}


@dataclass(frozen=True, eq=False, slots=True)
class Co3dFrame:
    number: int
    image: str  # this path and the next start at the category's folder
    mask: str | None  # the probability that a pixel shows the object
    lens: Lens
    pose: np.ndarray  # [4, 4], already with OpenGL axes


def is_co3d_sequence(folder: Path) -> bool:
    return (folder.parent / ANNOTATIONS).is_file() and (folder / "images").is_dir()


def read_sequences(path: Path) -> dict[str, list[Co3dFrame]]:
    """Return each sequence's frames, in the file's order. Frames without a camera are left out."""
    sequences = defaultdict(list)
    try:
        for record in json.loads(gzip.decompress(path.read_bytes())):
            if record.get("viewpoint") is not None:
                sequences[str(record["sequence_name"])].append(_frame(record))
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, TypeError, KeyError, AttributeError) as error:
        raise NvsError(f"{path} is damaged, or is not CO3D's list of frames ({error!r}). Restore it.") from error
    return dict(sequences)


def read_set_list(path: Path) -> dict[tuple[str, int], Split]:
    """Return the split of each frame that is listed, by its sequence and number."""
    try:
        # A frame that is in several sets is not trained on.
        sets = sorted(read_json(path).items(), key=lambda item: ("train", "val", "test").index(_split(item[0])))
        return {(str(sequence), int(number)): _split(name) for name, rows in sets for sequence, number, _ in rows}
    except (ValueError, TypeError, AttributeError) as error:
        raise NvsError(f"{path} is not one of CO3D's set lists, which hold [sequence, frame, path] by set.") from error


def read_many_view_splits(category: Path) -> dict[str, dict[int, Split]]:
    """Return the splits by frame number of each sequence that a many-view set list names. The first such list wins."""
    sequences: dict[str, dict[int, Split]] = {}
    for path in sorted(category.glob("set_lists/set_lists_manyview_*.json")):
        listed = defaultdict[str, dict[int, Split]](dict)
        for (name, number), split in read_set_list(path).items():
            listed[name][number] = split
        sequences = listed | sequences
    return dict(sequences)


def _split(name: str) -> Split:
    return _SPLITS.get(name, "test")


def _frame(record: dict[str, Any]) -> Co3dFrame:
    viewpoint, (height, width) = record["viewpoint"], map(int, record["image"]["size"])
    # In the older NDC both axes run from -1 to 1 across the image. In the newer only the shorter side does.
    half = np.array([width, height]) / 2
    scales = {"ndc_norm_image_bounds": half, "ndc_isotropic": half.min()}
    scale = scales[viewpoint.get("intrinsics_format", "ndc_norm_image_bounds").lower()]
    focal, centre = (
        np.array(viewpoint[name], float).reshape(2) * scale for name in ("focal_length", "principal_point")
    )
    rotation, translation = np.array(viewpoint["R"], float).reshape(3, 3), np.array(viewpoint["T"], float).reshape(3)
    return Co3dFrame(
        int(record["frame_number"]),
        _within_category(record["image"]["path"]),
        _within_category(record["mask"]["path"]) if record.get("mask") else None,
        Lens("PINHOLE", width, height, *focal.tolist(), *(half - centre).tolist()),
        pose_from_opencv(rigid((rotation * _TO_OPENCV).T, translation * _TO_OPENCV)),
    )


def _within_category(path: str) -> str:
    """The file's paths start with the category's name, which its folder need not have kept."""
    if ".." in (parts := path.split("/")[1:]) or not all(parts):
        raise ValueError(f"the path {path} leaves the category's folder")
    return "/".join(parts)
