import io
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from nvs.errors import NvsError
from nvs.formats.images.video_reader import VIDEO_SUFFIXES, open_video
from tests.formats.samples import add_to_sample_entry, box, display_p3_profile, hdr_frame, write_video

RAMP = np.dstack([*(3 * np.indices((47, 65))), np.full((47, 65), 90)]).astype(np.uint8)  # odd both ways


def first_picture(path):
    with open_video(path) as footage:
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
    frame = hdr_frame(grey, white)
    tags = {"color_trc": curve, "color_primaries": 9, "colorspace": 9, "color_range": 1}
    write_video(str(path := tmp_path / "a.mov"), [frame], "libx265", "yuv420p10le", **tags)
    picture = first_picture(path)
    np.testing.assert_allclose(picture[32, 16], 118, atol=20)
    assert picture[32, 96].min() > 215


def test_a_video_that_is_cut_short_gives_the_frames_before_the_cut(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(20, 48, 64, 3), dtype=np.uint8)
    write_video(str(path := tmp_path / "a.mkv"), frames)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with open_video(path) as footage:
        assert 8 <= len(list(footage.frames())) <= 10
        assert footage.damaged


def test_a_playlist_is_no_video_and_a_long_one_is_refused_at_once(tmp_path, monkeypatch):
    write_video(str(tmp_path / "a.mp4"), [RAMP] * 5)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    monkeypatch.setattr("nvs.formats.images.video_reader.MAX_FRAMES", 4)
    for name, words in (("list.mp4", "not a video"), ("a.mp4", "more than 4 frames")):
        with pytest.raises(NvsError, match=words), open_video(tmp_path / name):
            pass


def test_metadata_need_not_be_utf8(tmp_path):
    write_video(str(path := tmp_path / "a.mp4"), [RAMP])
    content = path.read_bytes()
    assert b"VideoHandler" in content and b"Lavf" in content
    path.write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler").replace(b"Lavf", b"L\xe0vf"))
    np.testing.assert_allclose(first_picture(path), RAMP, atol=6)


def plain(colour, size=(64, 64)):
    return np.full((*size, 3), colour, np.uint8)


def read_all(path):
    with open_video(path) as footage:
        return [footage.picture(frame, 1600).astype(int) for frame in footage.frames()], footage


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(suffix, "libx264") for suffix in (".ts", ".m2ts", ".3gp", ".flv", ".avi", ".mkv", ".h264")]
    + [(suffix, "mpeg2video") for suffix in (".mpg", ".vob", ".m2v", ".mxf")]
    + [(".wmv", "wmv2"), (".hevc", "libx265"), (".y4m", "rawvideo")],
)
def test_every_kind_of_container_is_read(tmp_path, suffix, codec):
    write_video(str(path := tmp_path / f"a{suffix}"), [plain((200, 100, 50))] * 12, codec, "yuv420p")
    pictures, footage = read_all(path)
    assert suffix in VIDEO_SUFFIXES and not footage.damaged
    np.testing.assert_allclose([each[32, 32] for each in pictures], [(200, 100, 50)] * 12, atol=4)
    np.testing.assert_allclose(footage.times() / footage.times()[-1], np.arange(12) / 11, atol=0.003)
    assert footage.times()[-1] < 0.5  # Exposure times are fitted in these seconds.


def test_joined_streams_have_rising_times_and_their_true_length(tmp_path, monkeypatch):
    parts = []
    for start in (100, 0, 90_000):
        frames = [av.VideoFrame.from_ndarray(plain(100), "rgb24") for _ in range(4)]
        for number, frame in enumerate(frames):
            frame.pts = start + number
        write_video(str(path := tmp_path / "a.ts"), frames)
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))
    monkeypatch.setattr("nvs.formats.images.video_reader.MAX_FRAMES", 20)
    np.testing.assert_allclose(read_all(path)[1].times(), np.arange(12) / 30)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (3, 0.299, 0.114), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
def test_the_matrix_and_the_range_are_undone(tmp_path, matrix, red, blue, bits, full_range):
    colour = np.array([230, 100, 30]) / 255
    luma = colour @ (red, 1 - red - blue, blue)
    yuv = np.array([luma, (colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    scale = 2 ** (bits - 8)
    levels = yuv * (2**bits - 1) + (0, 128 * scale, 128 * scale)
    levels = levels if full_range else (yuv * (219, 224, 224) + (16, 128, 128)) * scale
    planes = (
        np.repeat(np.rint(levels), (64, 16, 16))[:, None].repeat(64, 1).astype(np.uint8 if bits == 8 else np.uint16)
    )
    frame = av.VideoFrame.from_ndarray(planes, pixels := "yuv420p" if bits == 8 else "yuv420p10le")
    write_video(str(path := tmp_path / "a.mkv"), [frame], "ffv1", pixels, colorspace=matrix, color_range=1 + full_range)
    np.testing.assert_allclose(first_picture(path)[32, 32], colour * 255, atol=2)


@pytest.mark.parametrize(
    ("primaries", "curve", "stored", "shown"),
    [(primaries, curve, (64, 64, 64), (64, 64, 64)) for primaries in (1, 5, 6, 9, 11, 12) for curve in (1, 2)]
    + [
        (12, 1, (204, 102, 51), (219, 94, 31)),
        (1, 8, (55, 55, 55), (128, 128, 128)),
        (1, 13, (9, 99, 199), (9, 99, 199)),
    ],
)
def test_sdr_keeps_its_brightness_and_gets_srgb_primaries(tmp_path, primaries, curve, stored, shown):
    write_video(str(path := tmp_path / "a.mp4"), [plain(stored)], color_primaries=primaries, color_trc=curve)
    np.testing.assert_allclose(first_picture(path)[32, 32], shown, atol=3)


def test_a_videos_color_profile_is_applied(tmp_path):
    write_video(str(path := tmp_path / "a.mp4"), [plain((204, 102, 51))])
    add_to_sample_entry(path, box(b"colr", "4s", b"prof", rest=display_p3_profile()))
    np.testing.assert_allclose(first_picture(path)[32, 32], (219, 94, 31), atol=3)


@pytest.mark.parametrize("turns", [0, 1])
def test_the_clean_aperture_is_cut_out_before_turning(tmp_path, turns):
    write_video(str(path := tmp_path / "a.mp4"), [RAMP[:46, :64]], rotation=(90 * turns, False))
    add_to_sample_entry(path, box(b"clap", "8i", 40, 1, 30, 1, 8, 1, -6, 1))  # its size, and its centre's offset
    level = av.logging.get_level()
    np.testing.assert_allclose(first_picture(path), np.rot90(RAMP[2:32, 20:60], turns), atol=6)
    assert av.logging.get_level() == level
    with open_video(path) as footage:
        grey = footage.grey(next(footage.frames()), 20)
    np.testing.assert_allclose(grey, cv2.resize(cv2.cvtColor(RAMP[2:32, 20:60], cv2.COLOR_RGB2GRAY), (20, 15)), atol=4)


@pytest.mark.parametrize(("mode", "axis"), [(1, 0), (2, 1)], ids=["top and bottom", "side by side"])
def test_a_3d_video_gives_one_eyes_view(tmp_path, mode, axis):
    write_video(str(path := tmp_path / "a.mp4"), [np.concatenate([RAMP, 255 - RAMP], axis)])
    add_to_sample_entry(path, box(b"st3d", "IB", 0, mode))
    np.testing.assert_allclose(first_picture(path), RAMP, atol=8)


def test_a_cube_map_is_refused_as_one(tmp_path):
    write_video(str(path := tmp_path / "a.mp4"), [RAMP])
    projection = box(b"proj", rest=box(b"prhd", "16x") + box(b"cbmp", "12x"))
    add_to_sample_entry(path, box(b"sv3d", rest=box(b"svhd", "5x") + projection))
    with pytest.raises(NvsError, match="cube map"):
        first_picture(path)


@pytest.mark.parametrize(
    ("name", "codec", "tags"),
    [
        ("a.mts", "libx264", {"flags": av.codec.context.Flags.interlaced_dct.value}),
        ("a.mkv", "ffv1", {"field_order": 2}),
    ],
)
def test_a_moving_edge_has_no_combs(tmp_path, name, codec, tags):
    """The edge moves 6 pixels from field to field, so every frame must be one of the fields' pictures."""
    fields = [plain(np.where(np.arange(128) < 20 + 6 * number, 220, 30)[:, None], (64, 128)) for number in range(10)]
    woven = [
        np.where(np.arange(64)[:, None, None] % 2, *pair[::-1]) for pair in zip(fields[::2], fields[1::2], strict=True)
    ]
    write_video(str(path := tmp_path / name), woven, codec, "yuv420p", **tags)
    pictures, _ = read_all(path)
    errors = np.array([[np.abs(picture - field).mean() for field in fields] for picture in pictures])
    assert (errors.argmin(1) // 2).tolist() == [0, 1, 2, 3, 4]
    assert errors.min(1).max() < 1.5  # a woven frame is 4.5 from either


def test_alpha_is_kept_and_hidden_colors_do_not_bleed(tmp_path):
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[:, :33], pixels[:, 33:] = (200, 0, 0, 255), (0, 255, 0, 0)
    write_video(str(path := tmp_path / "a.mov"), [av.VideoFrame.from_ndarray(pixels, "rgba")], "png", "rgba")
    with open_video(path) as footage:
        picture = footage.picture(next(footage.frames()), 32)
    np.testing.assert_allclose(picture[9, 15:17], [(200, 0, 0, 255), (200, 0, 0, 128)], atol=2)
    assert not picture[:, 17:, 3].any()


def test_a_webms_alpha_is_kept(tmp_path):
    pixels = np.dstack([plain(100), np.repeat([[255] * 32 + [0] * 32], 64, 0).astype(np.uint8)])
    write_video(
        str(path := tmp_path / "a.webm"), [av.VideoFrame.from_ndarray(pixels, "rgba")], "libvpx-vp9", "yuva420p"
    )
    np.testing.assert_allclose(first_picture(path)[9, [8, 56], 3], (255, 0), atol=2)


def test_motion_jpeg_frames_may_have_exif(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(RAMP)).save(jpeg := io.BytesIO(), "JPEG", quality=98, subsampling=0, exif=exif)
    with av.open(str(path := tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("mjpeg", rate=30)
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = 47, 65, "yuvj444p"
        packet = av.Packet(jpeg.getvalue())
        packet.stream, packet.pts, packet.dts, packet.time_base = stream, 0, 0, Fraction(1, 30)
        container.mux(packet)
    np.testing.assert_allclose(first_picture(path), RAMP, atol=6)


def test_sound_that_outlasts_the_pictures_is_no_damage(tmp_path):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        pictures, sound = container.add_stream("ffv1", rate=30), container.add_stream("pcm_s16le", rate=8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), np.int16), "s16", "stereo")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux([*pictures.encode(av.VideoFrame.from_ndarray(RAMP, "rgb24")), *pictures.encode()])
        container.mux([*sound.encode(silence), *sound.encode()])
    assert not read_all(path)[1].damaged
