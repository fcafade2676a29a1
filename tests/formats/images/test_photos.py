import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from nvs.formats.images.metadata import copy_without_metadata
from nvs.formats.images.photos import UnreadableImage, allow_large_images, read_image, read_info
from tests.capture.datasets import gps_exif, save
from tests.formats.samples import display_p3_profile, write_heic

NOISE = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


# How each EXIF orientation stores an upright picture, from the standard's table of where row 0 and column 0 lie.
STORED = {
    1: lambda upright: upright,
    2: lambda upright: upright[:, ::-1],
    3: lambda upright: upright[::-1, ::-1],
    4: lambda upright: upright[::-1],
    5: lambda upright: upright.swapaxes(0, 1),
    6: lambda upright: upright[:, ::-1].swapaxes(0, 1),
    7: lambda upright: upright[::-1, ::-1].swapaxes(0, 1),
    8: lambda upright: upright[::-1].swapaxes(0, 1),
}
RAMP = np.dstack([*(7 * np.indices((24, 32))), np.full((24, 32), 90)]).astype(np.uint8)
P3_ORANGE, SRGB_ORANGE = (204, 102, 51), (219, 94, 31)  # one colour, by the conversion in CSS Color 4


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_pictures_stand_upright(tmp_path, orientation, suffix):
    path = save(tmp_path / f"a{suffix}", STORED[orientation](RAMP), orientation)
    assert read_info(path).upright_size == (32, 24)
    np.testing.assert_allclose(read_info(path).apply_orientation(read_image(path).pixels), RAMP.astype(int), atol=12)


@pytest.mark.parametrize("turns", [0, 3])
def test_a_heic_is_turned_once(tmp_path, turns):
    upright = cv2.resize(RAMP, (128, 64))
    path = write_heic(tmp_path / "a.HEIC", np.rot90(upright, -turns), turns=turns)
    assert read_info(path).upright_size == (128, 64)
    assert np.abs(read_info(path).apply_orientation(read_image(path).pixels) - upright.astype(int)).mean() < 3


def test_display_p3_becomes_srgb(tmp_path):
    orange = np.full((64, 64, 3), P3_ORANGE, np.uint8)
    paths = [save(tmp_path / name, orange, icc_profile=display_p3_profile()) for name in ("a.jpg", "a.webp", "a.tif")]
    for path in [*paths, write_heic(tmp_path / "a.heic", orange, primaries=12)]:
        np.testing.assert_allclose(read_image(path).pixels[32, 32], SRGB_ORANGE, atol=4, err_msg=path.name)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_becomes_rgb(tmp_path, name):
    Image.new("CMYK", (8, 8), (255, 0, 127, 0)).save(tmp_path / name)
    picture = read_image(tmp_path / name)
    np.testing.assert_allclose(picture.pixels[4, 4], (0, 255, 128), atol=3)
    assert picture.copyable_suffixes == ()


def test_a_jpeg_is_shrunk_while_decoding_only_by_a_whole_factor(tmp_path):
    path = save(tmp_path / "a.jpg", RAMP)
    picture = read_image(path, 10)
    np.testing.assert_allclose(picture.pixels, RAMP.reshape(12, 2, 16, 2, 3).mean((1, 3)), atol=3)
    assert picture.copyable_suffixes == ()
    assert read_image(save(path, RAMP[:23]), 10).pixels.shape == (23, 32, 3)


@pytest.mark.parametrize("place", [(-33.85, 151.2, 12.5), (31.5, -35.5, -420.0), (48.1, 11.6, np.nan)])
def test_gps_is_read_in_every_hemisphere(tmp_path, place):
    np.testing.assert_allclose(read_info(save(tmp_path / "a.jpg", NOISE, exif=gps_exif(*place))).gps, place, atol=1e-7)
    assert read_info(save(tmp_path / "b.jpg", NOISE, exif=gps_exif(0, 0, 0))).gps is None


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_scaled_and_never_copied(tmp_path, channels, name):
    cv2.imwrite(str(tmp_path / name), NOISE[..., :channels].astype(np.uint16) * 257)
    picture = read_image(tmp_path / name)
    np.testing.assert_array_equal(picture.pixels[..., ::-1], np.broadcast_to(NOISE[..., :channels], NOISE.shape))
    assert picture.copyable_suffixes == ()


def test_alpha_is_kept_only_where_something_is_clear(tmp_path):
    assert read_image(save(tmp_path / "a.png", np.full((4, 4, 4), 255, np.uint8))).pixels.shape == (4, 4, 3)
    np.testing.assert_array_equal(read_image(save(tmp_path / "b.png", NOISE[..., :2])).pixels, NOISE[..., [0, 0, 0, 1]])


def test_a_color_profile_is_applied_unless_it_is_srgb(tmp_path):
    swapped = SRGB.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")  # red is blue
    picture = read_image(save(tmp_path / "a.png", NOISE, icc_profile=swapped))
    np.testing.assert_allclose(picture.pixels.astype(int), NOISE[..., ::-1], atol=2)
    assert picture.copyable_suffixes == ()
    for profile in SRGB, b"not a profile":
        assert read_image(save(tmp_path / "b.png", NOISE, icc_profile=profile)).copyable_suffixes == (".png",)


@pytest.mark.parametrize(
    "tags, focal",
    [
        ({0xA405: 36}, 36 / 43.27 * 40),
        ({0x920A: 50.0, 0xA20E: 1000.0, 0xA210: 3, 0xA002: 3200}, 50.0),  # a 32 mm sensor, shrunk to 32 pixels
        ({0xA405: 0, 0x920A: 4.0}, None),
    ],
)
def test_the_focal_length_comes_from_exif(tmp_path, tags, focal):
    exif = Image.Exif()
    exif.get_ifd(0x8769).update(tags)
    info = read_info(save(tmp_path / "a.jpg", NOISE, exif=exif, xmp=b'<a drone-dji:GimbalPitchDegree="-90.0"/>'))
    assert (info.focal, info.pitch) == (pytest.approx(focal), pytest.approx(-np.pi / 2))


@pytest.mark.parametrize("name, progressive", [("a.jpg", False), ("a.jpg", True), ("a.png", False)])
def test_a_copy_keeps_the_pixels_and_nothing_else(tmp_path, name, progressive):
    exif, text = Image.Exif(), PngInfo()
    exif.get_ifd(0x8825)[0x12] = "secret"
    text.add_text("Author", "secret")
    path = save(
        tmp_path / name, NOISE, exif=exif, xmp=b"secret", comment="secret", pnginfo=text, progressive=progressive
    )
    path.write_bytes(path.read_bytes() + b"\xff\xd8 a phone's secret attachment \xff\xd9")
    copy_without_metadata(path, tmp_path / "copy" / name)
    plain = save(tmp_path / "plain" / name, NOISE, progressive=progressive)
    assert (tmp_path / "copy" / name).read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.heic"])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_truncated_picture_is_unreadable(tmp_path, name):
    content = (write_heic if name == "a.heic" else save)(tmp_path / name, np.tile(NOISE, (4, 4, 1))).read_bytes()
    for length in 0, 10, 100, len(content) * 3 // 4:
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(UnreadableImage):
            read_image(tmp_path / name)


def test_a_huge_picture_is_refused_from_its_header_but_a_phones_largest_is_not(tmp_path):
    content, size = save(tmp_path / "a.jpg", NOISE).read_bytes(), struct.Struct(">BHH")
    (tmp_path / "a.jpg").write_bytes(content.replace(size.pack(8, 24, 32), size.pack(8, 12240, 16320)))
    (tmp_path / "b.jpg").write_bytes(content.replace(size.pack(8, 24, 32), size.pack(8, 60000, 60000)))
    with allow_large_images(), pytest.raises(UnreadableImage, match=r"b\.jpg.*300 megapixels"):
        assert read_info(tmp_path / "a.jpg").width == 16320
        read_info(tmp_path / "b.jpg")


def test_digital_zoom_makes_another_lens_and_broken_exif_counts_as_none(tmp_path):
    devices = []
    for zoom in (0, 1, 2):
        exif = Image.Exif()
        exif.get_ifd(0x8769)[0xA404] = zoom
        devices.append(read_info(save(tmp_path / "a.jpg", NOISE, exif=exif)).device)
    assert devices[0] == devices[1] != devices[2]
    assert read_info(save(tmp_path / "a.webp", NOISE, exif=b"not a TIFF header")).upright_size == (32, 24)


@pytest.mark.parametrize(("reference", "altitude"), [(0, 400), (1, -400), (2, 400), (3, -400)])
def test_every_altitude_reference_has_its_sign(tmp_path, reference, altitude):
    exif = gps_exif(31.5, 35.5, 400)
    exif.get_ifd(0x8825)[5] = bytes([reference])
    assert read_info(save(tmp_path / "a.jpg", NOISE, exif=exif)).gps[2] == altitude


@pytest.mark.parametrize(
    ("tags", "taken"),
    [
        ({0x9003: "2001:09:09 01:46:40"}, 1e9),
        ({0x9003: "2001:09:09 01:46:41", 0x9291: "05 "}, 1e9 + 1.05),
        ({0x9003: "2001-09-09T01:46:40+02:00", 0x9291: "   "}, 1e9),
        ({0x9003: "0000:00:00 00:00:00"}, None),
        ({0x9003: "    :  :     :  :  "}, None),
        ({}, None),
    ],
)
def test_the_time_of_capture_comes_from_exif(tmp_path, tags, taken):
    exif = Image.Exif()
    exif.get_ifd(0x8769).update(tags)
    assert read_info(save(tmp_path / "a.jpg", NOISE, exif=exif)).taken == taken


@pytest.mark.parametrize(
    ("seconds", "f_number", "speed", "value"),
    [
        (1 / 128, 16.0, 100, 15),
        (0.5, 2.0, (400, 0), 1),
        (0.5, 0.0, 100, None),
        (0.0, 2.0, 100, None),
        (1.0, 2.0, 0, None),
    ],
)
def test_the_exposure_value_comes_from_exif(tmp_path, seconds, f_number, speed, value):
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0x829A: seconds, 0x829D: f_number, 0x8827: speed})
    assert read_info(save(tmp_path / "a.jpg", NOISE, exif=exif)).exposure_value == value
