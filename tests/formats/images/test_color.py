"""Every tag that says what a picture's values mean."""

import struct
import zlib

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from nvs.formats.images.color import ColorSpace, to_srgb
from nvs.formats.images.photos import UnreadableImage, allow_large_images, read_image, read_info
from tests.capture.datasets import save
from tests.formats.samples import display_p3_profile, hdr_frame, write_heic

NOISE = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
P3_ORANGE, SRGB_ORANGE = (204, 102, 51), (219, 94, 31)  # one colour, by the conversion in CSS Color 4
ADOBE_GREEN, SRGB_GREEN = (117, 199, 75), (40, 200, 60)  # likewise
P3 = (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
SRGB = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)


def fixed(*values):
    return struct.pack(f">{len(values)}I", *(round(value * 100_000) for value in values))


def write_png(path, pixels, at=33, **chunks):
    """uint8 or uint16 RGB by OpenCV, with more chunks at the offset `at`, which by default follows the header."""
    content = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
    parts = [name.encode() + data for name, data in chunks.items()]
    added = b"".join(struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    path.write_bytes(content[:at] + added + content[at:])
    return path


def plain(colour):
    return np.full((16, 16, 3), colour, np.uint8)


def iccp(profile):
    return b"name\0\0" + zlib.compress(profile)


def linear_profile():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    start = profile.index(b"para")  # the three channels share this curve
    profile[start : start + 12] = b"curv" + bytes(8)  # a curve without points is the identity
    return bytes(profile)


@pytest.mark.parametrize(
    ("chunks", "stored", "shown"),
    [
        ({"gAMA": fixed(1)}, 55, 128),
        ({"gAMA": fixed(1 / 1.8)}, 109, 128),
        ({"cHRM": fixed(*P3)}, P3_ORANGE, SRGB_ORANGE),
        ({"gAMA": fixed(1 / 2.2), "cHRM": fixed(*SRGB[:4], 0.21, 0.71, *SRGB[6:])}, ADOBE_GREEN, SRGB_GREEN),
        ({"gAMA": fixed(1), "iCCP": iccp(display_p3_profile())}, P3_ORANGE, SRGB_ORANGE),
        ({"gAMA": fixed(1), "iCCP": iccp(b"not a profile")}, 55, 128),
        ({"cICP": bytes([12, 13, 0, 1]), "iCCP": iccp(linear_profile())}, P3_ORANGE, SRGB_ORANGE),
        ({"cICP": bytes([1, 13, 0, 0])}, (16, 126, 235), (0, 128, 255)),
        ({"cICP": bytes([9, 16, 0, 1])}, 148, 255),
    ],
)
def test_a_pngs_color_chunks_are_applied_in_their_order_of_precedence(tmp_path, chunks, stored, shown):
    picture = read_image(path := write_png(tmp_path / "a.png", plain(stored), **chunks))
    np.testing.assert_allclose(picture.pixels.astype(int), plain(shown), atol=2)
    assert picture.copyable_suffixes == ()
    np.testing.assert_array_equal(read_image(path, labels=True).pixels, plain(stored))


@pytest.mark.parametrize(
    "chunks",
    [
        {"gAMA": fixed(0.45455), "cHRM": fixed(*SRGB)},
        {"gAMA": fixed(0), "cHRM": bytes(32)},
        {"gAMA": fixed(1), "cHRM": fixed(*P3), "sRGB": b"\0"},
        {"gAMA": fixed(1), "cICP": bytes([1, 13, 0, 1])},
    ],
)
def test_chunks_that_mean_srgb_or_nothing_change_nothing(tmp_path, chunks):
    picture = read_image(write_png(tmp_path / "a.png", NOISE, **chunks))
    np.testing.assert_array_equal(picture.pixels, NOISE)
    assert picture.copyable_suffixes == (".png",)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("chunks", [{"gAMA": fixed(1)}, {"iCCP": iccp(linear_profile())}], ids=["gAMA", "profile"])
def test_sixteen_linear_bits_keep_their_shadows(tmp_path, chunks, channels):
    levels = NOISE[..., :channels] / 255
    linear = np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)
    path = write_png(tmp_path / "a.png", np.rint(65535 * linear).astype(np.uint16), **chunks)
    np.testing.assert_allclose(read_image(path).pixels, np.broadcast_to(255 * levels, NOISE.shape), atol=1.5)


def write_tiff(path, samples, tags):
    """Uncompressed uint16 [height, width, channels], with `tags` as {number: a short, or bytes}."""
    height, width, channels = samples.shape
    data, entries = samples.astype("<u2").tobytes(), b""
    tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 277: channels, 278: height, 279: len(data)} | tags
    for number, value in sorted(tags.items()):
        is_bytes = isinstance(value, bytes)
        entries += struct.pack("<HHII", number, *((7, len(value), 8 + len(data)) if is_bytes else (3, 1, value)))
        data += value if is_bytes else b""
    path.write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )
    return path


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_raw_converters_linear_tiff_keeps_its_shadows(tmp_path, orientation):
    dark = NOISE // 26  # sRGB is linear here
    tags = {274: orientation, 34675: linear_profile()}
    path = write_tiff(tmp_path / "a.tif", np.rint(dark * (257 / 12.92)), tags)
    np.testing.assert_allclose(read_image(path).pixels, dark.astype(int), atol=1)


def test_a_tiff_may_count_from_white(tmp_path):
    path = write_tiff(tmp_path / "a.tif", NOISE[..., :1].astype(int) * 257, {262: 0})
    np.testing.assert_array_equal(read_image(path).pixels[..., 0], 255 - NOISE[..., 0])


@pytest.mark.parametrize(
    ("tags", "options", "stored", "shown"),
    [
        ({0xA001: 0xFFFF, 0xA005: {1: "R03"}}, {}, ADOBE_GREEN, SRGB_GREEN),
        ({0xA001: 2}, {}, ADOBE_GREEN, SRGB_GREEN),
        ({0xA001: 0xFFFF, 0xA500: 1.0}, {}, 55, 128),
        ({0xA001: 0xFFFF, 0xA005: {1: "R03"}}, {"icc_profile": display_p3_profile()}, P3_ORANGE, SRGB_ORANGE),
        ({0xA001: 1, 0xA005: {1: "R03"}}, {}, ADOBE_GREEN, ADOBE_GREEN),
        ({0xA001: 0xFFFF, 0xA005: {1: "R98"}}, {}, ADOBE_GREEN, ADOBE_GREEN),
    ],
)
def test_exif_names_the_color_space_where_no_profile_does(tmp_path, tags, options, stored, shown):
    exif = Image.Exif()
    exif[0x8769] = tags
    picture = read_image(save(tmp_path / "a.jpg", plain(stored), exif=exif, **options))
    np.testing.assert_allclose(picture.pixels.astype(int), plain(shown), atol=3)
    assert bool(picture.copyable_suffixes) == (stored == shown)


@pytest.mark.parametrize(("curve", "white"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_an_hdr_heif_has_ordinary_brightness(tmp_path, curve, white):
    """By ITU-R BT.2408, a signal of 0.38 is a grey card at 26 cd/m², and white is 203: that ratio is 100 in sRGB."""
    path = write_heic(tmp_path / "a.HIF", hdr_frame(0, 0.38, white, 1), primaries=9, transfer=curve)
    np.testing.assert_allclose(read_image(path).pixels[32, 32::64], np.repeat([[0], [100], [255], [255]], 3, 1), atol=3)


def test_an_hdr_profile_is_read_by_its_codes(tmp_path):
    profile = bytearray(display_p3_profile())
    entry = profile.index(b"cprt")
    profile[entry : entry + 12] = b"cicp" + struct.pack(">II", len(profile), 12)
    path = save(tmp_path / "a.tif", plain(148), icc_profile=bytes(profile) + b"cicp" + bytes([0, 0, 0, 0, 9, 16, 0, 1]))
    assert read_image(path).pixels.min() >= 253


@pytest.mark.parametrize("primaries", [4, 5, 6, 7, 8, 9, 11, 12, 22])
def test_primaries_are_converted_as_ffmpeg_converts_them(primaries):
    """FFmpeg's `colorspace` filter works on YUV, so the colours are pale ones, which no gamut clips."""
    pale = 100 + NOISE // 5
    frame = VideoReformatter().reformat(av.VideoFrame.from_ndarray(pale, "rgb24"), format="yuv444p12le")
    graph = av.filter.Graph()
    source = graph.add("buffer", "video_size=32x24:pix_fmt=yuv444p12le:time_base=1/1")
    arguments = f"iprimaries={primaries}:primaries=1:itrc=13:trc=13:ispace=6:space=6:irange=tv:range=tv"
    graph.link_nodes(source, graph.add("colorspace", arguments), graph.add("buffersink")).configure()
    graph.vpush(frame)
    theirs = VideoReformatter().reformat(graph.vpull(), format="rgb48le").to_ndarray() / 257
    np.testing.assert_allclose(to_srgb(pale, ColorSpace.from_codes(primaries, 13)), theirs, atol=1.5)


def test_a_png_may_have_large_metadata_up_to_a_limit(tmp_path, monkeypatch):
    text = PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * (3 << 20) + '<a GimbalPitchDegree="-90"/>', zip=True)
    path = save(tmp_path / "a.png", NOISE, pnginfo=text)
    with allow_large_images():
        assert read_info(path).pitch == pytest.approx(-np.pi / 2)
        np.testing.assert_array_equal(read_image(path).pixels, NOISE)
    monkeypatch.setattr("nvs.formats.images.photos._MAX_PNG_METADATA", 2 << 20)
    with allow_large_images(), pytest.raises(UnreadableImage, match="metadata is larger than 2 MB"):
        read_info(path)


def test_a_pngs_exif_may_follow_its_pixels(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    assert read_info(write_png(tmp_path / "a.png", NOISE, at=-12, eXIf=exif.tobytes()[6:])).upright_size == (24, 32)
