from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

from nvs.api.render import render
from nvs.errors import NvsError
from nvs.models.base import Viewpoint
from nvs.synthetic.still_life import still_life
from tests.support.exact_model import ExactModel
from tests.support.exact_run import exact_run, exact_views, serve

MODEL = ExactModel(still_life(backdrop=False))


@pytest.fixture
def run(tmp_path, monkeypatch):
    views = exact_views(MODEL, tmp_path / "project")
    views[4] = replace(views[4], name="images/a.b.jpg", camera=views[4].camera.resized(33, 21))
    run = exact_run(MODEL, tmp_path / "project", views, held_out=["ring/0.png", "images/a.b.jpg"])
    serve(monkeypatch, "render", run, MODEL)
    return run


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read(path):
    return np.array(Image.open(path)).astype(int)


@pytest.mark.parametrize("path", ["orbit", "spiral", "interpolate"])
def test_every_frame_of_a_flight_shows_the_scene(run, path):
    result = render(path=path, frames=6)
    assert result.output == run.project.root / f"renders/exact-{path}.mp4"
    with av.open(str(result.output)) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert frames.shape == (6, 48, 64, 3) == (result.frames, result.height, result.width, 3)
    assert ((frames < 200).any(axis=3).mean(axis=(1, 2)) > 0.2).all()
    assert np.abs(frames[0].astype(int) - frames[1]).mean() > 5


def test_test_views_keep_their_photos_paths_and_sizes(run):
    folder = render(path="test").output
    assert set(contents(folder)) == {"ring/0.png", "images/a.b.png"}
    expected = MODEL.render(Viewpoint(run.project.views[0].camera)).color.permute(1, 2, 0).numpy()
    np.testing.assert_array_equal(read(folder / "images/a.b.png"), np.rint(255 * expected))


def test_photos_of_several_sizes_make_one_video(run, tmp_path):
    result = render(path="test", output=tmp_path / "a.MP4")
    with av.open(str(result.output)) as container:
        assert [(frame.width, frame.height) for frame in container.decode(video=0)] == [(34, 22)] * 2


def test_channels_show_the_geometry_and_depth_has_one_scale(run):
    views = [view for view in run.training_views if view.name in ("ring/1.png", "ring/3.png")]
    surfaces = [MODEL.scene.surface(view.camera) for view in views]
    folders = {channel: render(path="train", channel=channel).output for channel in ("alpha", "normal", "depth")}
    hit = surfaces[0].depth > 0
    np.testing.assert_array_equal(read(folders["alpha"] / views[0].name)[..., 1], 255 * hit)
    np.testing.assert_allclose(
        read(folders["normal"] / views[0].name)[hit] / 127.5 - 1, surfaces[0].normal[hit], atol=0.01
    )

    depths = np.concatenate([surface.depth.ravel() for surface in surfaces])
    colours = np.concatenate([read(folders["depth"] / view.name).reshape(-1, 3) for view in views])
    np.testing.assert_array_equal(colours.any(axis=1), depths > 0)
    by_depth = colours[depths > 0][depths[depths > 0].argsort()]
    assert np.percentile(np.abs(np.diff(by_depth, axis=0)).max(axis=1), 99) < 8
    assert by_depth[0, 0] > by_depth[0, 2] and by_depth[-1, 0] < by_depth[-1, 2]


def test_a_folder_holds_the_frames_of_one_finished_render(run, tmp_path, monkeypatch):
    folder = tmp_path / "frames"
    render(output=folder, frames=5)
    (folder / "notes.txt").write_text("mine")
    render(output=folder, frames=2, size=(31, 17))
    before = contents(folder)
    assert set(before) == {"frame_00000.png", "frame_00001.png", "notes.txt"}
    assert read(folder / "frame_00001.png").shape == (17, 31, 3)

    def interrupted(title, items):
        yield items[0]
        raise KeyboardInterrupt

    monkeypatch.setattr("nvs.progress.track", interrupted)
    with pytest.raises(KeyboardInterrupt):
        render(output=folder, frames=3)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("path", "output"),
    [
        ("test", "project/images"),
        ("test", "project"),
        ("orbit", "project/renders/../images/ring"),
        ("test", "photos"),
        ("orbit", "photos"),
        ("orbit", "photos/notes"),
        ("orbit", "photos/notes/below/a.mp4"),
    ],
)
def test_the_users_files_are_left_as_they_are(run, tmp_path, path, output):
    (tmp_path / "photos/ring").mkdir(parents=True)
    for name in ("ring/0.png", "frame_00900.png", "notes"):
        Image.new("RGB", (4, 4)).save(tmp_path / "photos" / name, "PNG")
    before = contents(tmp_path)
    with pytest.raises(NvsError, match="hoose another"):
        render(path=path, output=tmp_path / output)
    assert contents(tmp_path) == before


def test_the_test_path_needs_held_out_views(run, monkeypatch):
    serve(monkeypatch, "render", replace(run, config=replace(run.config, held_out=[])), MODEL)
    with pytest.raises(NvsError, match="--holdout"):
        render(path="test")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "loop"}, "orbit, spiral"),
        ({"channel": "z"}, "rgb, depth"),
        ({"size": (0, 4)}, "from 1 to 8192"),
        ({"size": (4, 9000)}, "from 1 to 8192"),
        ({"size": "4x4"}, "--size must be 2 whole numbers"),
        ({"frames": 0}, "from 1 to"),
        ({"frames": 2.5}, "whole number"),
        ({"path": "test", "frames": 3}, "Leave out --frames"),
        ({"output": "a.avi"}, "ending in .mp4"),
    ],
)
def test_bad_arguments_are_refused_before_a_project_is_opened(tmp_path, arguments, message):
    with pytest.raises(NvsError, match=message):
        render(project=tmp_path / "absent", **arguments)
