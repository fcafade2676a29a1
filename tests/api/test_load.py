import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nvs
from nvs.synthetic.still_life import still_life
from tests.cli.running import CHECKOUT
from tests.support.exact_model import ExactModel
from tests.support.exact_run import exact_run, exact_views, serve

MODEL = ExactModel(still_life(backdrop=False))
CAMERA = nvs.look_at((3, -1, 2), (0, 0, 0.3), size=(40, 30))


@pytest.fixture
def scene(tmp_path, monkeypatch):
    serve(monkeypatch, "load", exact_run(MODEL, tmp_path, exact_views(MODEL, tmp_path, 1)), MODEL)
    return nvs.load()


def test_any_camera_sees_the_true_scene(scene):
    picture, truth = scene.render(CAMERA, geometry=True, background=(1, 0, 0)), MODEL.scene.surface(CAMERA)
    hit = truth.depth > 0
    assert hit.any() and (picture.alpha == hit).all() and (picture.pixels[~hit] == (255, 0, 0)).all()
    np.testing.assert_allclose(picture.depth, truth.depth, atol=1e-5)
    np.testing.assert_allclose(picture.normal[hit], truth.normal[hit], atol=1e-5)


@pytest.mark.parametrize(
    "change", [{"pose": np.eye(3)}, {"pose": CAMERA.pose.T}, {"pose": 2 * np.eye(4)}, {"width": 0}, {"fx": np.nan}]
)
def test_an_impossible_camera_is_refused(scene, change):
    with pytest.raises(nvs.NvsError, match="camera's"):
        scene.render(replace(CAMERA, **change))


def test_the_examples_in_the_manual_run(posed_source, tmp_path, monkeypatch, capsys):
    """As written, one after another, but on a small posed capture and with training cut short."""
    monkeypatch.chdir(tmp_path)
    process, train = nvs.process, nvs.train
    monkeypatch.setattr(nvs, "process", lambda _, **options: process(posed_source, **options))
    monkeypatch.setattr(nvs, "train", lambda **options: train(**options | {"time": None, "steps": 80}))
    monkeypatch.setattr(nvs, "export_mesh", partial(nvs.export_mesh, resolution=32))
    manual, names = (CHECKOUT / "docs/python.md").read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
    assert all(Path(name).stat().st_size for name in ("fox.mp4", "fox.glb", "fox.spz", "flight.gif"))
    assert np.array(Image.open("above.png")).std() > 10
    assert len(names["points"]) > 100 and names["camera"].sees(names["points"]).all()
    assert "[Rendering]" in capsys.readouterr().out
    assert not [name for name in nvs.__all__ if not re.search(rf"nvs\.{name}\b", manual)]
