import numpy as np
import pytest
from PIL import Image, ImageOps, features

from nvs.formats.images.heif import HeifImage
from nvs.formats.images.photos import UnreadableImage, allow_large_images, read_image, read_info
from tests.capture.datasets import gps_exif
from tests.formats.samples import box, display_p3_profile, write_heic

RAMP = np.dstack([*(2 * np.indices((100, 120))), np.full((100, 120), 90)]).astype(np.uint8)
needs_avif = pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="this Pillow writes no AVIF")


def upright(path):
    pixels = read_info(path).apply_orientation(read_image(path).pixels)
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
        with allow_large_images(), pytest.raises(UnreadableImage, match=words):
            read_image(path)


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
            with allow_large_images():
                assert upright(path).size
        except UnreadableImage:
            refused += 1
    assert 0 < refused < 300


def test_a_grid_of_countless_tiny_tiles_is_refused_before_any_is_decoded(tmp_path):
    content = write_heic(path := tmp_path / "a.heic", RAMP[:64, :64], tile=64).read_bytes()
    own_tile, many_tiles = box(b"dimg", "3H", 1, 1, 2), box(b"dimg", "HH", 1, 255 * 255, rest=b"\0\2" * 255 * 255)
    # The new `meta` box is appended and the old one renamed, so that the offsets stay right. Its tile is one pixel.
    start, end = content.index(b"meta") - 4, content.index(b"mdat") - 4
    parts = content[start + 8 : end].replace(box(b"iref", "I", 0, rest=own_tile), box(b"iref", "I", 0, rest=many_tiles))
    parts = b"ispe".join([*parts.rsplit(b"ispe", 1)[:1], bytes(4) + b"\0\0\0\1" * 2 + parts.rsplit(b"ispe", 1)[1][12:]])
    rest = content[end:].replace(b"mdat\0\0\0\0", b"mdat\0\0\xfe\xfe", 1)
    path.write_bytes(content[:end].replace(b"meta", b"free", 1) + rest + box(b"meta", rest=parts))
    with pytest.raises(UnreadableImage, match="10,000 tiles"):
        read_image(path)


@needs_avif
def test_an_empty_alpha_picture_counts_as_damage(tmp_path):
    Image.fromarray(np.dstack([RAMP, RAMP[..., 0]])).save(path := tmp_path / "a.avif", speed=10)
    with path.open("rb") as file:
        image = HeifImage(file)
        image._alpha.properties.insert(0, (b"ispe", bytes(12)))
        with pytest.raises(ValueError, match="empty"):
            image.decode()
