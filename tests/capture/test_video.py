from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from nvs.capture.images.video import Measures, add_frames, choose_frames
from nvs.capture.loaders.source import read_source
from tests.formats.samples import add_to_sample_entry, box, write_video

WALL = cv2.resize(np.random.default_rng(0).integers(256, size=(30, 150, 3), dtype=np.uint8), None, fx=6, fy=6)
# It trembles in place, then creeps, then sweeps.
SHIFTS = np.concatenate([np.resize([0, 2], 60), np.arange(0, 120, 2), np.arange(120, 600, 8)])


def chosen_from(source, scratch, count):
    capture = read_source(source, [])
    add_frames(capture, scratch, count, 1600)
    return capture.shots


def test_frames_are_sharp_evenly_spread_by_motion_and_the_same_every_time(tmp_path):
    frames = [WALL[:, shift : shift + 240] for shift in SHIFTS]
    frames = [cv2.blur(frame, (7, 1)) if number % 3 else frame for number, frame in enumerate(frames)]
    write_video(str(tmp_path / "a.mp4"), frames)
    first, second = (chosen_from(tmp_path / "a.mp4", tmp_path / name, 12) for name in "12")
    numbers = np.array([int(shot.name[6:12]) for shot in first])
    assert not any(numbers % 3)
    np.testing.assert_allclose([shot.time for shot in first], np.interp(numbers, numbers[[0, -1]], (0, 1)))
    assert np.abs(SHIFTS[numbers] - np.arange(25, 600, 50)).max() <= 30
    assert [shot.path.read_bytes() for shot in first] == [shot.path.read_bytes() for shot in second]


def test_a_folder_of_videos_shares_the_frames_by_motion(tmp_path):
    for name, speed in (("slow.MOV", 2), ("fast.mp4", 6)):
        write_video(str(tmp_path / name), [WALL[:, speed * number :][:, :240] for number in range(40)])
    (tmp_path / "cut off.mp4").write_bytes((tmp_path / "fast.mp4").read_bytes()[:999])
    assert list(read_source(tmp_path, []).left_out) == ["cut off.mp4"]
    folders = [shot.name.split("/")[0] for shot in chosen_from(tmp_path, tmp_path / ".scratch", 16)]
    assert folders == ["fast"] * 12 + ["slow"] * 4


@pytest.mark.parametrize("seed", range(20))
def test_as_many_frames_are_chosen_as_asked_however_the_camera_moves(seed):
    random = np.random.default_rng(seed)
    total, count = random.integers(1, 60, 2)
    steps = random.exponential(size=total) ** 4 * (random.random(total) < seed / 19)
    chosen = choose_frames(Measures(random.random(total), np.cumsum(steps) - steps[0]), count)
    assert chosen == sorted(set(chosen))
    assert len(chosen) == min(count, total) and chosen[0] >= 0 and chosen[-1] < total


def test_times_follow_the_timestamps_when_the_frame_rate_varies(tmp_path):
    ticks = np.cumsum([0] + [1] * 10 + [4] * 9)
    frames = [av.VideoFrame.from_ndarray(WALL[:, 8 * number :][:, :240].copy(), "rgb24") for number in range(20)]
    for frame, tick in zip(frames, ticks.tolist(), strict=True):
        frame.pts, frame.time_base = 7 + tick, Fraction(1, 30)
    write_video(str(tmp_path / "a.mp4"), frames)
    shots = chosen_from(tmp_path / "a.mp4", tmp_path / "scratch", 20)
    np.testing.assert_allclose([shot.time for shot in shots], ticks / ticks[-1])


def test_a_tagged_3d_panorama_gives_whole_panoramas_of_one_eye(tmp_path):
    write_video(str(path := tmp_path / "a.mp4"), [WALL[:120, :240]] * 3)
    projection = box(b"proj", rest=box(b"prhd", "16x") + box(b"equi", "20x"))
    add_to_sample_entry(path, box(b"st3d", "IB", 0, 1) + box(b"sv3d", rest=box(b"svhd", "5x") + projection))
    shots = chosen_from(path, tmp_path / "scratch", 3)
    assert [(shot.info.is_panorama, shot.size) for shot in shots] == [(True, (120, 60))] * 3
