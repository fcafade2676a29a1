import multiprocessing

import av
import numpy as np
import pytest

from nvs.formats.images.video_writer import write_video

RED = np.full((33, 47, 3), (255, 0, 0), np.uint8)


def test_the_video_is_what_browsers_play(tmp_path):
    path = tmp_path / "a: b %d.mp4"
    assert write_video(path, [RED] * 5, (47, 33), 30) == (48, 34)
    content = path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        codec, frames = stream.codec_context, list(container.decode(stream))
        assert (codec.name, codec.pix_fmt, stream.average_rate, len(frames)) == ("h264", "yuv420p", 30, 5)
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
    planes = frames[-1].to_ndarray()
    # BT.709's red; BT.601's luma would be 81.
    np.testing.assert_allclose(planes[:34], 63, atol=1)
    np.testing.assert_allclose(planes[34:].reshape(2, -1).mean(1), (102, 240), atol=1)


def test_only_a_finished_video_replaces_an_earlier_one(tmp_path):
    def interrupted():
        yield RED
        raise KeyboardInterrupt

    write_video(tmp_path / "a.mp4", [RED], (47, 33), 30)
    before = (tmp_path / "a.mp4").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / "a.mp4", interrupted(), (47, 33), 30)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    write_video(tmp_path / "a.mp4", [RED] * 2, (47, 33), 30)
    assert (tmp_path / "a.mp4").read_bytes() != before


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_writes_a_video_after_its_parent_did(tmp_path):
    arguments = [np.zeros((240, 320, 3), np.uint8)] * 2, (320, 240), 30
    write_video(tmp_path / "parent.mp4", *arguments)
    child = multiprocessing.get_context("fork").Process(target=write_video, args=(tmp_path / "child.mp4", *arguments))
    child.start()
    child.join(60)
    child.kill()
    assert (tmp_path / "child.mp4").read_bytes() == (tmp_path / "parent.mp4").read_bytes()
