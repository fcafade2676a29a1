"""Niantic's .spz: each attribute quantised to bytes, one attribute after another, and compressed.

Versions 1 to 3 are one gzip stream. Version 4 has a plain header and a zstd stream for each attribute. Version 3 is
written, since older readers refuse 4.
"""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from nvs.formats.splats.notes import Notes, read_setting, setting_lines
from nvs.formats.splats.values import TERMS, MalformedError, Splats, logits, to_bytes

LOG_SCALES = (-10, 255 / 16 - 10)  # the least and the most that a byte holds

_MAGIC = b"NGSP"
_HEADER = struct.Struct("<4sIIBBBB")  # magic, version, count, degree, fractional bits, flags, streams in version 4
_ANTIALIASED = 1
_COLOUR_STEP = 0.15 * 255
_ROTATION_STEP = 511 * math.sqrt(2)  # no component but the largest can pass the root of one half
_OTHERS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])
_SHIFTS = np.array([20, 10, 0], np.uint32)
_GZIP_WITH_COMMENT = b"\x1f\x8b\x08\x10\0\0\0\0\0\xff"  # no time and no name
_FEW = 100_000  # so many splats fit in memory however small their file is


def write_spz(file: BinaryIO, splats: Splats, notes: Notes) -> None:
    # Positions wrap round silently, so the farthest splat decides how fine they all can be.
    bits = min(22, math.floor(math.log2((2**23 - 1) / max(np.abs(splats.positions).max(), 1))))
    if bits < 0:
        raise OverflowError("a splat lies more than 8 million units from the origin")
    positions = np.rint(splats.positions * 2**bits).astype("<i4", order="C").view(np.uint8).reshape(-1, 4)[:, :3]
    degree, flags = TERMS.index(splats.harmonics.shape[1]), _ANTIALIASED * notes.antialiased
    attributes = [
        positions,
        to_bytes(255 * splats.opacities),
        to_bytes(_COLOUR_STEP * splats.harmonics[:, 0] + 127.5),
        to_bytes(16 * (splats.log_scales - LOG_SCALES[0])),
        _pack_rotations(np.roll(splats.unit_quaternions, -1, axis=1)),
        to_bytes(128 * splats.harmonics[:, 1:] + 128),
    ]
    header = _HEADER.pack(_MAGIC, 3, len(splats), degree, bits, flags, 0)
    stream = gzip.compress(b"".join([header, *(each.tobytes() for each in attributes)]), 6, mtime=0)
    comment = "\n".join(setting_lines(notes.setting)).encode()
    file.write(_GZIP_WITH_COMMENT + comment + b"\0" + stream[len(_GZIP_WITH_COMMENT) :])


def read_spz(file: BinaryIO, size: int) -> tuple[Splats, Notes]:
    start = file.read(1 << 14)
    file.seek(0)
    header, streams = (_read_zstd if start.startswith(_MAGIC) else _read_gzip)(file, size)
    if [len(stream) for stream in streams] != header.sizes:
        raise MalformedError(f"it does not hold the {header.count:,} splats that its header promises")
    positions, opacities, colours, scales, rotations, higher = (
        np.frombuffer(stream, np.uint8).reshape(header.count, width)
        for stream, width in zip(streams, header.widths, strict=True)
    )
    if header.version == 1:
        places = positions.view("<f2").astype(np.float64)
    else:
        padded = np.pad(positions.reshape(-1, 3), ((0, 0), (1, 0)))  # so that the sign lands in the top bit
        places = padded.view("<i4").reshape(-1, 3) / 2.0 ** (header.bits + 8)
    terms = higher.reshape(header.count, header.widths[-1] // 3, 3)[:, : TERMS[-1] - 1] / np.float32(128) - 1
    splats = Splats(
        places,
        scales / np.float32(16) + LOG_SCALES[0],
        np.roll(_unpack_rotations(rotations), 1, axis=1).astype(np.float32),
        logits(opacities[:, 0] / 255),
        np.concatenate([(colours[:, None] - np.float32(127.5)) / _COLOUR_STEP, terms], axis=1),
    )
    comment = start[len(_GZIP_WITH_COMMENT) :].partition(b"\0")[0] if start[:4] == _GZIP_WITH_COMMENT[:4] else b""
    return splats, Notes(bool(header.flags & _ANTIALIASED), read_setting(comment.decode("latin-1").splitlines()))


@dataclass(frozen=True)
class _Header:
    version: int
    count: int
    degree: int
    bits: int
    flags: int
    streams: int

    @classmethod
    def parse(cls, content: bytes, versions: tuple[int, ...], file_size: int) -> "_Header":
        if len(content) < _HEADER.size or not content.startswith(_MAGIC):
            raise MalformedError("it has no .spz header")
        header = cls(*_HEADER.unpack(content)[1:])
        if header.version not in versions:
            raise MalformedError(f"it claims version {header.version} of .spz, and nvs reads versions 1 to 4")
        if header.degree > 4 or header.bits > 31:
            raise MalformedError("its header is damaged")
        # A real splat compresses to ten bytes or more. This keeps memory in proportion to the file.
        if header.count > max(_FEW, file_size // 2):
            raise MalformedError(f"its header promises {header.count:,} splats, too many for {file_size:,} bytes")
        return header

    @property
    def widths(self) -> list[int]:
        """The bytes of each attribute of one splat."""
        return [6 if self.version == 1 else 9, 1, 3, 3, 3 if self.version < 3 else 4, 3 * (self.degree + 1) ** 2 - 3]

    @property
    def sizes(self) -> list[int]:
        return [self.count * width for width in self.widths]


def _read_gzip(file: BinaryIO, size: int) -> tuple[_Header, list[bytes]]:
    try:
        with gzip.GzipFile(fileobj=file) as stream:
            header = _Header.parse(stream.read(_HEADER.size), (1, 2, 3), size)
            streams = [stream.read(wanted) for wanted in header.sizes]
            stream.read(1)  # reaching the end checks the checksum
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MalformedError("it is cut short, damaged or no .spz file: it does not decompress") from error
    return header, streams


def _read_zstd(file: BinaryIO, size: int) -> tuple[_Header, list[bytes]]:
    import zstandard

    header = _Header.parse(file.read(_HEADER.size), (4,), size)
    streams = []
    try:
        file.seek(struct.unpack("<I", file.read(4))[0])
        packed_sizes = [struct.unpack("<QQ", file.read(16))[0] for _ in range(header.streams)]
        for packed, wanted in zip(packed_sizes, header.sizes, strict=False):
            with zstandard.ZstdDecompressor().stream_reader(file.read(min(packed, size))) as stream:
                streams.append(stream.read(wanted + 1))
    except (struct.error, zstandard.ZstdError) as error:
        raise MalformedError("it is cut short or damaged: it does not decompress") from error
    return header, streams + [b""] * (len(header.sizes) - len(streams))  # an empty attribute has no stream


def _pack_rotations(quaternions: np.ndarray) -> np.ndarray:
    """uint32 [N] from unit x y z w [N, 4]: which component is largest, then a sign and 9 bits for each other one."""
    largest = np.abs(quaternions).argmax(1)
    positive = quaternions * np.sign(np.take_along_axis(quaternions, largest[:, None], 1))
    others = np.take_along_axis(positive, _OTHERS[largest], 1)
    fields = np.rint(np.abs(others) * _ROTATION_STEP).clip(max=511).astype(np.int64) + 512 * (others < 0)
    return ((largest.astype(np.int64) << 30) + (fields << _SHIFTS).sum(1)).astype("<u4")


def _unpack_rotations(rotations: np.ndarray) -> np.ndarray:
    """x y z w [N, 4] from bytes [N, 4], or from the x, y and z [N, 3] of the older versions."""
    if rotations.shape[1] == 3:
        others, largest = rotations / 127.5 - 1, np.full(len(rotations), 3)
    else:
        packed = rotations.view("<u4")
        fields, largest = packed >> _SHIFTS, packed[:, 0] >> 30
        others = np.where(fields & 512, -1, 1) * (fields & 511) / _ROTATION_STEP
    quaternions = np.sqrt((1 - (others**2).sum(1, keepdims=True)).clip(0)).repeat(4, axis=1)
    np.put_along_axis(quaternions, _OTHERS[largest], others, 1)
    return quaternions
