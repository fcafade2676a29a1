"""This module converts pixels to 8-bit sRGB, from an ICC profile or from primaries and a transfer function."""

import io
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageCms

Chromaticities = tuple[float, ...]  # CIE x and y of white, red, green and blue: the order of PNG's cHRM

_D65, _ILLUMINANT_C = (0.3127, 0.3290), (0.310, 0.316)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_SMPTE_C = (0.630, 0.340, 0.310, 0.595, 0.155, 0.070)
SRGB_PRIMARIES = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
# Video, HEIF and PNG's cICP name primaries and transfer functions by the codes of ITU-T H.273.
_PRIMARIES = {
    4: (*_ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),  # NTSC of 1953
    5: (*_D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),  # BT.601 with 625 lines
    6: (*_D65, *_SMPTE_C),  # BT.601 with 525 lines
    7: (*_D65, *_SMPTE_C),
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),  # film
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    10: (1 / 3, 1 / 3, 1, 0, 0, 1, 0, 0),  # XYZ
    11: (0.314, 0.351, *_P3),  # DCI-P3
    12: (*_D65, *_P3),  # Display P3
    22: (*_D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),  # EBU 3213
}
# Every other code is taken for sRGB's curve. That includes BT.709's and its equals, as in web browsers: such video
# is graded to look right when its values go to an ordinary display unchanged.
_CURVES: dict[int, float | str] = {4: 2.2, 5: 2.8, 8: 1.0, 9: "log100", 10: "log316", 16: "pq", 17: 2.6, 18: "hlg"}
_REFERENCE_WHITE = 203  # cd/m², by ITU-R BT.2408; it becomes sRGB's white
_HLG_PEAK, _HLG_SYSTEM_GAMMA = 1000, 1.2  # of the reference display of ITU-R BT.2100
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_STRIP_PIXELS = 1 << 17  # this many are converted at a time, so that their floats stay in the cache
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}


@dataclass(frozen=True)
class ColorSpace:
    primaries: Chromaticities = SRGB_PRIMARIES
    curve: float | str = "srgb"  # an exponent that gives linear light, or "srgb", "pq", "hlg", "log100" or "log316"
    limited_range: bool = False  # whether black and white are 16 and 235 of 255

    @staticmethod
    def from_codes(primaries: int, transfer: int, limited_range: bool = False) -> "ColorSpace":
        """Look up the codes of H.273. Unspecified and reserved ones mean sRGB."""
        return ColorSpace(_PRIMARIES.get(primaries, SRGB_PRIMARIES), _CURVES.get(transfer, "srgb"), limited_range)

    @property
    def is_hdr(self) -> bool:
        return self.curve in ("pq", "hlg")

    @property
    def is_srgb(self) -> bool:
        """A gamma of 2.2 counts too, since that is how programs describe sRGB where only an exponent fits."""
        usual_curve = self.curve == "srgb" if isinstance(self.curve, str) else abs(self.curve - 2.2) < 0.05
        return usual_curve and not self.limited_range and np.allclose(self.primaries, SRGB_PRIMARIES, 0, 0.003)


Encoding = ColorSpace | ImageCms.ImageCmsTransform | None  # how samples become sRGB; None if they already are


def srgb_to_linear(levels: np.ndarray) -> np.ndarray:
    """Apply the sRGB decoding curve (EOTF) to values from 0 to 1."""
    return np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)


def are_primaries(chromaticities: Chromaticities) -> bool:
    """Tell real chromaticities, whose white lies inside their triangle, from the zeros that some programs write."""
    if len(chromaticities) != 8 or not all(abs(value) < 2 for value in chromaticities) or chromaticities[1] <= 0:
        return False
    white, corners = _xyz(chromaticities)
    return bool(abs(np.linalg.det(corners)) > 1e-3 and np.all(np.linalg.solve(corners, white) > 0))


def choose_encoding(profile: bytes | None, space: ColorSpace, channels: int) -> Encoding:
    """Prefer a usable ICC profile to `space`, unless either says PQ or HLG, which a profile only approximates."""
    for each in (space, _profile_codes(profile or b"")):
        if each.is_hdr:
            return each
    try:
        return _icc_transform(profile or b"", _MODES[channels])
    except (ImageCms.PyCMSError, OSError):
        return None if space.is_srgb or channels == 4 else space


def to_srgb(samples: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Convert uint8 or uint16 [height, width, channels] of grey, RGB or CMYK to uint8 sRGB [height, width, 3]."""
    if isinstance(encoding, ColorSpace):
        return _from_space(np.repeat(samples, 3, axis=2) if samples.shape[2] == 1 else samples, encoding)
    if samples.dtype == np.uint8:
        return _from_profile(samples, encoding)
    if encoding is None:
        return _from_profile(to_uint8(samples), None)
    # Pillow applies profiles to 8 bits only, which would band the shadows of a linear picture. So the two levels on
    # either side of each sample are converted, and the results are interpolated.
    pixels = np.empty((*samples.shape[:2], 3), np.uint8)
    for rows in _strips(samples):
        lower, rest = np.divmod(samples[rows], 257)
        below, above = (_from_profile(np.minimum(each, 255).astype(np.uint8), encoding) for each in (lower, lower + 1))
        pixels[rows] = np.rint(below + (above.astype(np.float32) - below) * (rest / np.float32(257)))
    return pixels


def to_uint8(samples: np.ndarray) -> np.ndarray:
    """Round uint16 samples to uint8, and leave uint8 ones as they are."""
    return samples if samples.dtype == np.uint8 else cv2.convertScaleAbs(samples, alpha=1 / 257).reshape(samples.shape)


def _strips(samples: np.ndarray) -> list[slice]:
    step = max(1, _STRIP_PIXELS // samples.shape[1])
    return [slice(start, start + step) for start in range(0, len(samples), step)]


def _from_profile(samples: np.ndarray, transform: ImageCms.ImageCmsTransform | None) -> np.ndarray:
    height, width, channels = samples.shape
    if transform is None and channels == 3:
        return samples
    image = Image.frombytes(_MODES[channels], (width, height), samples.tobytes())
    return np.asarray(transform.apply(image.convert(transform.input_mode)) if transform else image.convert("RGB"))


@lru_cache(maxsize=8)
def _icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is sRGB in effect, and raise if it is unusable."""
    mode = "RGB" if mode == "L" and profile[16:20] == b"RGB " else mode  # optimisers store grey RGB pictures as grey
    target = ImageCms.createProfile("sRGB")
    transform = ImageCms.buildTransform(io.BytesIO(profile), target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    probe = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


def _profile_codes(profile: bytes) -> ColorSpace:
    """Read the H.273 codes in the `cicp` tag of an ICC profile, which HDR profiles have."""
    table = profile[132 : 132 + 12 * int.from_bytes(profile[128:132])]
    for entry in range(0, len(table), 12):
        start = int.from_bytes(table[entry + 4 : entry + 8]) + 8
        if table[entry : entry + 4] == b"cicp" and start + 2 <= len(profile):
            return ColorSpace.from_codes(profile[start], profile[start + 1])
    return ColorSpace()


def _from_space(samples: np.ndarray, space: ColorSpace) -> np.ndarray:
    """Convert through linear light. Colours outside sRGB's gamut and highlights above reference white are clipped."""
    decoding, encoding = _linear_table(space, np.iinfo(samples.dtype).max), _srgb_table()
    matrix = np.linalg.solve(_to_xyz(SRGB_PRIMARIES), _to_xyz(space.primaries)) * (len(encoding) - 1)
    pixels = np.empty(samples.shape, np.uint8)
    for rows in _strips(samples):
        linear = decoding.take(samples[rows])
        if space.curve == "hlg":  # its OOTF: from the light of the scene to the light of the display
            luminance = cv2.transform(linear, _to_xyz(space.primaries)[1:2])
            linear *= (_HLG_PEAK / _REFERENCE_WHITE * luminance ** (_HLG_SYSTEM_GAMMA - 1))[..., None]
        pixels[rows] = encoding.take(cv2.transform(linear, matrix).astype(np.intp), mode="clip")
    return pixels


@lru_cache(maxsize=8)
def _linear_table(space: ColorSpace, white: int) -> np.ndarray:
    """Tabulate the linear light of each level: float32 [white + 1]."""
    signal = np.linspace(0, 1, white + 1)
    if space.limited_range:
        signal = ((np.arange(white + 1) * 256 / (white + 1) - 16) / 219).clip(0, 1)
    match space.curve:
        case "srgb":
            linear = srgb_to_linear(signal)
        case "pq":  # SMPTE ST 2084
            power = signal ** (1 / 78.84375)
            ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
            linear = 10_000 / _REFERENCE_WHITE * ratio ** (1 / 0.1593017578125)
        case "hlg":  # the inverse OETF of ITU-R BT.2100
            linear = np.where(
                signal > 0.5, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12, signal**2 / 3
            )
        case "log100" | "log316":
            linear = (signal > 0) * 10 ** ((2 if space.curve == "log100" else 2.5) * (signal - 1))
        case exponent:
            linear = signal ** float(exponent)
    return linear.astype(np.float32)


@lru_cache(maxsize=1)
def _srgb_table() -> np.ndarray:
    """Tabulate the nearest sRGB level for evenly spaced linear light from 0 to 1: uint8 [65536]."""
    return np.searchsorted(srgb_to_linear(np.arange(0.5, 255) / 255), np.linspace(0, 1, 1 << 16)).astype(np.uint8)


def _xyz(chromaticities: Chromaticities) -> tuple[np.ndarray, np.ndarray]:
    """Return white's XYZ at a luminance of 1 [3], and the primaries' xyz as columns [3, 3]."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    columns = np.stack([x, y, 1 - x - y])
    return columns[:, 0] / y[0], columns[:, 1:]


@lru_cache(maxsize=8)
def _to_xyz(chromaticities: Chromaticities) -> np.ndarray:
    """Return the matrix [3, 3] from linear RGB to XYZ, with white adapted to D65 by the Bradford transform."""
    white, corners = _xyz(chromaticities)
    gains = (_BRADFORD @ _xyz(SRGB_PRIMARIES)[0]) / (_BRADFORD @ white)
    return np.linalg.solve(_BRADFORD, gains[:, None] * _BRADFORD) @ (corners * np.linalg.solve(corners, white))
