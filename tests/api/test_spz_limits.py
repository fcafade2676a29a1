"""Scenes whose sizes a .spz file, or the web page that holds one, cannot keep as they are."""

import base64
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import nvs
from nvs.formats.splats.io import read_splats
from nvs.geometry.poses import transform_poses
from nvs.models.splats.io import open_splat_file, splats_to_model
from nvs.models.splats.sky_dome import SkyDome
from nvs.synthetic.still_life import still_life
from tests.support.exact_model import ExactModel
from tests.support.exact_run import exact_run, exact_views, serve
from tests.support.splats import plain_picture, psnr, random_splats

SPLATS = random_splats(40, log_scales=(-2.5, -1))
CAMERA = nvs.look_at((1, -4, 1), (0, 0, 0), size=(32, 24))


def serve_splats(tmp_path, monkeypatch, splats, unit=1.0, sky=None):
    """Make a run of the splats with all lengths times `unit`, and return CAMERA for that scene."""
    exact = ExactModel(still_life(backdrop=False))
    run = exact_run(exact, tmp_path / "project", exact_views(exact, tmp_path / "project", count=1, size=(8, 6)))
    camera = CAMERA.at(transform_poses(np.diag([unit, unit, unit, 1]), CAMERA.pose))
    run = replace(run, project=replace(run.project, views=[replace(run.project.views[0], camera=camera)]))
    splats = replace(splats, positions=unit * splats.positions, log_scales=splats.log_scales + np.float32(np.log(unit)))
    model = replace(splats_to_model(splats, 0.1 * unit, (0.0, 0.0, 0.0), torch.device("cpu")), sky=sky)
    for module in ("export_splats", "load"):
        serve(monkeypatch, module, run, model)
    return camera


@pytest.mark.parametrize("unit", [1e-5, 1.0, 1e4])
def test_a_scene_in_any_units_looks_the_same(tmp_path, monkeypatch, unit):
    camera = serve_splats(tmp_path, monkeypatch, SPLATS, unit)
    result = nvs.export_splats(output=tmp_path / "a.spz")
    assert (result.scale == 1) == (unit == 1)
    assert psnr(nvs.load(result.output).render(camera).rgb, nvs.load().render(camera).rgb) > 40

    page = nvs.export_splats(output=tmp_path / "a.html").output.read_text(encoding="utf-8")
    stated, packed, _ = re.findall(r"<script[^>]*>(.*?)</script>", page, re.DOTALL)
    (tmp_path / "page.spz").write_bytes(base64.b64decode(packed))
    pose = np.vstack([np.transpose(json.loads(stated)["poses"][0]), [0, 0, 0, 1]])
    shown = plain_picture(read_splats(tmp_path / "page.spz")[0], CAMERA.at(pose))
    assert psnr(shown, plain_picture(SPLATS, CAMERA)) > 40


def test_the_sources_units_are_never_changed(tmp_path, monkeypatch):
    serve_splats(tmp_path, monkeypatch, SPLATS, 1e4)
    with pytest.raises(nvs.NvsError, match=r"too large for a \.spz"):
        nvs.export_splats(output=tmp_path / "a.spz", frame="source")
    assert not (tmp_path / "a.spz").exists()


@pytest.mark.parametrize(
    ("name", "frame", "distance", "kept"),
    [
        ("a.spz", "source", 1e3, True),
        ("a.spz", "source", 1e4, False),
        ("a.ply", "source", 1e4, True),
        ("a.spz", "upright", 1e4, True),
        ("a.spz", "upright", 5e6, False),
        ("a.html", "upright", 5e6, False),
    ],
)
def test_a_sky_that_does_not_fit_is_left_out_and_the_scene_is_written(
    tmp_path, monkeypatch, name, frame, distance, kept
):
    splats = SPLATS[np.arange(len(SPLATS))]
    splats.positions[0], splats.log_scales[0] = (0, distance, 0), np.log(distance / 10)
    serve_splats(tmp_path, monkeypatch, splats, sky=SkyDome(0, 0, 0, 100, distance))
    result = nvs.export_splats(output=tmp_path / name, frame=frame)
    assert result.splats == len(SPLATS) - (not kept) and (result.scale == 1 or frame == "upright")


@pytest.mark.parametrize("up", [None, "x"])
def test_a_rescaled_file_knows_its_sky_whichever_way_is_up(tmp_path, monkeypatch, up):
    splats = SPLATS[np.arange(len(SPLATS))]
    splats.positions[0], splats.log_scales[0] = (0, 1e4, 0), np.log(1e3)
    serve_splats(tmp_path, monkeypatch, splats, sky=SkyDome(30, 40, 50, 100, 1e4))
    model = open_splat_file(nvs.export_splats(output=tmp_path / "a.spz").output, torch.device("cpu"), up).model
    distances = np.linalg.norm(model.tensors()["positions"].numpy() - model.sky[:3], axis=1)
    np.testing.assert_allclose(distances, np.linalg.norm(splats.positions - (30, 40, 50), axis=1), atol=0.05)


@pytest.mark.parametrize("name", ["a.spz", "a.html"])
def test_a_stray_that_would_coarsen_every_position_is_refused(tmp_path, monkeypatch, name):
    serve_splats(tmp_path, monkeypatch, replace(SPLATS, positions=np.vstack([SPLATS.positions[1:], [5e6, 0, 0]])))
    with pytest.raises(nvs.NvsError, match=r"from the origin.*--bounds"):
        nvs.export_splats(output=tmp_path / name)
    assert nvs.export_splats(output=tmp_path / name, bounds=(-2, -2, -2, 2, 2, 2)).splats == 39
