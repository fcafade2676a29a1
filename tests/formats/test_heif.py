import numpy as np
import pytest
from PIL import Image, ImageOps, features

from nvs.formats.pictures import UnreadablePicture, decoding_photos, read_info, read_picture
from tests.capture.datasets import gps_exif
from tests.formats.samples import box, display_p3_profile, write_heic

RAMP = np.dstack([*(2 * np.indices((100, 120))), np.full((100, 120), 90)]).astype(np.uint8)
needs_avif = pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="this Pillow writes no AVIF")


def upright(path):
    pixels = read_info(path).stand_upright(read_picture(path).pixels)
    assert pixels.shape[1::-1] == read_info(path).upright_size
    return pixels.astype(int)


def test_a_phones_grid_is_joined_and_turned_once_and_keeps_its_exif(tmp_path):
    exif = gps_exif(48.1, 11.6, 500)
    exif[0x0112] = 6
    path = write_heic(tmp_path / "a.heic", np.rot90(RAMP), turns=3, tile=64, exif=exif)
    assert np.abs(upright(path) - RAMP).mean() < 2
    np.testing.assert_allclose(read_info(path).gps, (48.1, 11.6, 500))


def test_cropping_and_mirroring_apply_in_their_order(tmp_path):
    properties = [box(b"clap", "8i", 61, 1, 40, 1, -39, 2, 10, 1), box(b"imir", "B", 1)]
    path = write_heic(tmp_path / "a.heic", RAMP, turns=1, properties=properties)
    assert np.abs(upright(path) - np.rot90(RAMP[40:80, 10:71][:, ::-1])).mean() < 2


@needs_avif
@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_from_libavif_is_read_as_libavif_reads_it(tmp_path, orientation):
    """libavif turns the EXIF orientation into `irot` and `imir`, and stores alpha as an auxiliary picture."""
    (exif := Image.Exif())[0x0112] = orientation
    image = Image.fromarray(np.dstack([RAMP, 255 - RAMP[..., 0]]))
    options = {"quality": 95, "speed": 10, "alpha_premultiplied": orientation == 1}
    image.save(path := tmp_path / "a.avif", exif=exif, xmp=b'<a GimbalPitchDegree="-90"/>', **options)
    with Image.open(path) as theirs:
        assert np.abs(upright(path) - np.asarray(ImageOps.exif_transpose(theirs))).mean() < 1
    assert read_info(path).pitch == pytest.approx(-np.pi / 2)


def test_a_profile_is_preferred_to_the_codes(tmp_path):
    profile = box(b"colr", "4s", b"prof", rest=display_p3_profile())
    path = write_heic(
        tmp_path / "a.heic", np.full((64, 64, 3), (204, 102, 51), np.uint8), primaries=9, properties=[profile]
    )
    np.testing.assert_allclose(upright(path)[32, 32], (219, 94, 31), atol=4)


def test_a_huge_picture_and_an_unknown_coding_are_refused_with_their_cause(tmp_path):
    content = write_heic(path := tmp_path / "a.heic", RAMP).read_bytes()
    huge = content.replace(box(b"ispe", "III", 0, 120, 100), box(b"ispe", "III", 0, 60_000, 60_000))
    for changed, words in ((huge, "megapixels"), (content.replace(b"hvc1", b"vvc1"), "vvc1")):
        path.write_bytes(changed)
        with decoding_photos(), pytest.raises(UnreadablePicture, match=words):
            read_picture(path)


def test_a_damaged_container_is_refused_or_gives_a_picture_of_its_stated_size(tmp_path):
    crop = box(b"clap", "8i", 100, 1, 60, 1, 0, 1, 0, 1)
    content = write_heic(
        path := tmp_path / "a.heic", RAMP[:64], tile=64, properties=[crop], exif=Image.Exif()
    ).read_bytes()
    # The decoder's setup is most of the header, and is FFmpeg's to check.
    places = np.r_[: content.index(b"hvcC") + 8, content.rindex(b"ispe") - 4 : content.index(b"mdat") + 12]
    random, refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[random.choice(places)] = random.choice([0, 1, 255, random.integers(256)])
        path.write_bytes(damaged)
        try:
            with decoding_photos():
                assert upright(path).size
        except UnreadablePicture:
            refused += 1
    assert 0 < refused < 300
