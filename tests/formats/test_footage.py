from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from nvs.errors import NvsError
from nvs.formats.footage import open_footage
from tests.formats.samples import write_video

RAMP = np.dstack([*(3 * np.indices((47, 65))), np.full((47, 65), 90)]).astype(np.uint8)  # odd both ways


def first_picture(path):
    with open_footage(path) as footage:
        return footage.picture(next(footage.frames()), 1600).astype(int)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_of_odd_size_is_shown_as_its_tag_says(tmp_path, turns, mirrored):
    write_video(str(path := tmp_path / "a: b.mov"), [RAMP], rotation=(90 * turns, mirrored))
    np.testing.assert_allclose(first_picture(path), np.rot90(RAMP, turns)[:, :: -1 if mirrored else 1], atol=6)


def test_wide_pixels_become_square(tmp_path):
    write_video(str(path := tmp_path / "a.mp4"), [RAMP], aspect=Fraction(2))
    np.testing.assert_allclose(first_picture(path), cv2.resize(RAMP, (130, 47)), atol=6)


@pytest.mark.parametrize(("curve", "grey", "white"), [(18, 0.38, 0.75), (16, 0.38, 0.58)], ids=["HLG", "PQ"])
def test_ten_bit_hdr_has_ordinary_brightness(tmp_path, curve, grey, white):
    """The signal levels are those of ITU-R BT.2408 for an 18% grey card, which is 118 in sRGB, and for white paper."""
    planes = np.full((96, 64), 512, np.uint16)
    planes[:64, :32], planes[:64, 32:] = 64 + 876 * grey, 64 + 876 * white
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p10le")
    tags = {"color_trc": curve, "color_primaries": 9, "colorspace": 9, "color_range": 1}
    write_video(str(path := tmp_path / "a.mov"), [frame], "libx265", "yuv420p10le", **tags)
    picture = first_picture(path)
    np.testing.assert_allclose(picture[32, 16], 118, atol=20)
    assert picture[32, 48].min() > 215


def test_a_video_that_is_cut_short_gives_the_frames_before_the_cut(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(20, 48, 64, 3), dtype=np.uint8)
    write_video(str(path := tmp_path / "a.mkv"), frames)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with open_footage(path) as footage:
        assert 8 <= len(list(footage.frames())) <= 10


def test_a_playlist_is_no_video_and_a_long_one_is_refused_at_once(tmp_path, monkeypatch):
    write_video(str(tmp_path / "a.mp4"), [RAMP] * 5)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    monkeypatch.setattr("nvs.formats.footage.MOST_FRAMES", 4)
    for name, words in (("list.mp4", "not a video"), ("a.mp4", "more than 4 frames")):
        with pytest.raises(NvsError, match=words), open_footage(tmp_path / name):
            pass


def test_metadata_need_not_be_utf8(tmp_path):
    write_video(str(path := tmp_path / "a.mp4"), [RAMP])
    content = path.read_bytes()
    assert b"VideoHandler" in content and b"Lavf" in content
    path.write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler").replace(b"Lavf", b"L\xe0vf"))
    np.testing.assert_allclose(first_picture(path), RAMP, atol=6)
