"""This module reads and writes the .splat format, which has 32 bytes a splat, no header and no higher harmonics."""

from typing import BinaryIO

import numpy as np

from nvs.errors import MalformedError
from nvs.formats.splats.arrays import SplatArrays, logits, rgb_to_sh, to_bytes
from nvs.formats.splats.metadata import SplatMetadata
from nvs.geometry.sh import SH_C0

_RECORD = np.dtype(
    [("position", "<f4", 3), ("scale", "<f4", 3), ("color", "u1", 3), ("opacity", "u1"), ("quaternion", "u1", 4)]
)


def write_dot_splat(file: BinaryIO, splats: SplatArrays, _metadata: SplatMetadata) -> None:
    """Write the largest and most opaque splats first, for viewers that draw while they load."""
    records = np.empty(len(splats), _RECORD)
    records["position"], records["scale"] = splats.positions, np.exp(splats.log_scales)
    records["color"] = to_bytes(255 * (0.5 + SH_C0 * splats.harmonics[:, 0]))
    records["opacity"] = to_bytes(255 * splats.opacities)
    records["quaternion"] = to_bytes(128 * splats.unit_quaternions + 128)
    file.write(records[np.argsort(-splats.log_scales.sum(1) - np.log(splats.opacities), kind="stable")].tobytes())


def read_dot_splat(file: BinaryIO, size: int) -> tuple[SplatArrays, SplatMetadata]:
    if size % _RECORD.itemsize:
        raise MalformedError(f"it is cut short or is no .splat file: its {size:,} bytes are not a multiple of 32")
    records = np.frombuffer(file.read(size), _RECORD)
    quaternions = records["quaternion"] / np.float32(128) - 1
    # With no header, this is the only sign that the bytes are splats at all.
    plausible = (np.abs(np.linalg.norm(quaternions, axis=1) - 1) < 0.1) & (records["scale"] >= 0).all(1)
    if 2 * plausible.sum() < len(records):
        raise MalformedError("it is no .splat file: most of its sizes or rotations are impossible")
    log_scales = np.log(records["scale"]).clip(min=-40)
    colors = rgb_to_sh(records["color"] / 255)
    positions = records["position"].astype(np.float64)
    return SplatArrays(positions, log_scales, quaternions, logits(records["opacity"] / 255), colors), SplatMetadata()
