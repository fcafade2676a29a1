import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngInfo

from nvs.formats.pictures import UnreadablePicture, copy_without_metadata, read_info, read_picture
from tests.capture.datasets import save

NOISE = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_stand_upright_as_pillow_has_them(tmp_path, orientation, suffix):
    path = save(tmp_path / f"a{suffix}", NOISE, orientation)
    with Image.open(path) as image:
        truth = ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(read_info(path).stand_upright(read_picture(path).pixels), truth)
    assert read_info(path).upright_size == truth.size


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_scaled_and_never_copied(tmp_path, channels):
    cv2.imwrite(str(tmp_path / "a.png"), NOISE[..., :channels].astype(np.uint16) * 257)
    picture = read_picture(tmp_path / "a.png")
    np.testing.assert_array_equal(picture.pixels[..., ::-1], np.broadcast_to(NOISE[..., :channels], NOISE.shape))
    assert picture.verbatim_suffixes == ()


def test_alpha_is_kept_only_where_something_is_clear(tmp_path):
    assert read_picture(save(tmp_path / "a.png", np.full((4, 4, 4), 255, np.uint8))).pixels.shape == (4, 4, 3)
    np.testing.assert_array_equal(
        read_picture(save(tmp_path / "b.png", NOISE[..., :2])).pixels, NOISE[..., [0, 0, 0, 1]]
    )


def test_a_colour_profile_is_applied_unless_it_is_srgb(tmp_path):
    swapped = SRGB.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")  # red is blue
    picture = read_picture(save(tmp_path / "a.png", NOISE, icc_profile=swapped))
    np.testing.assert_allclose(picture.pixels.astype(int), NOISE[..., ::-1], atol=2)
    assert picture.verbatim_suffixes == ()
    for profile in SRGB, b"not a profile":
        assert read_picture(save(tmp_path / "b.png", NOISE, icc_profile=profile)).verbatim_suffixes == (".png",)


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


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_truncated_picture_is_unreadable(tmp_path, name):
    content = save(tmp_path / name, NOISE).read_bytes()
    for length in 0, 10, 100, len(content) * 3 // 4:
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(UnreadablePicture):
            read_picture(tmp_path / name)


def test_a_huge_picture_is_refused_from_its_header(tmp_path):
    content = save(tmp_path / "a.jpg", NOISE).read_bytes()
    (tmp_path / "a.jpg").write_bytes(
        content.replace(struct.pack(">BHH", 8, 24, 32), struct.pack(">BHH", 8, 60000, 60000))
    )
    with pytest.raises(UnreadablePicture, match="megapixels"):
        read_info(tmp_path / "a.jpg")
