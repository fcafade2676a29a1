"""Exports within a number of splats or bytes, and conversions from one splat file to another."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import nvs
from nvs.arguments import parse_bytes
from nvs.formats.splats.arrays import SplatArrays
from nvs.formats.splats.io import read_splats, write_splats
from nvs.formats.splats.metadata import SplatMetadata
from nvs.models.splats.pruning import Pruner
from nvs.models.splats.sh_palette import with_sh_palette
from nvs.models.splats.source import SplatSource
from nvs.project.directory import open_project
from nvs.project.scale import Scale, write_scale
from tests.cli.running import invoke, suggested
from tests.support.notes import collected_notes
from tests.support.splats import plain_picture, psnr, random_splats, read_page

CAMERA = nvs.look_at((0, -4, 0), (0, 0, 0), size=(32, 24))
HELD_OUT = "00.png", "06.png"


def test_pruning_and_tuning_beat_keeping_the_most_opaque_splats_and_read_no_photo(trained_project, tmp_path):
    model, whole = nvs.load(project=trained_project), nvs.export_splats(project=trained_project)
    splats, metadata = read_splats(whole.output)
    write_splats(tmp_path / "opaque.ply", splats[np.argsort(-splats.opacities)[:600]], metadata)
    for photo in (trained_project / "images").iterdir():
        photo.write_bytes(b"")
    result = nvs.export_splats(project=trained_project, output=tmp_path / "a.ply", max_splats=600)
    assert 590 < result.splats == len(read_splats(result.output)[0]) <= 600 and result.pruned >= whole.splats - 600
    gains = []
    for camera in map(model.cameras.get, HELD_OUT):
        ours, opaque = (nvs.load(tmp_path / name).render(camera).rgb for name in ("a.ply", "opaque.ply"))
        gains.append(psnr(ours, model.render(camera).rgb) - psnr(opaque, model.render(camera).rgb))
    assert np.mean(gains) > 4 and min(gains) > 2  # With the seed, one view's gain ranges from 2.5 to 9 dB.


def test_what_is_hidden_goes_first_and_what_is_huge_but_out_of_view_stays():
    splats = random_splats(60, log_scales=(-2.6, -2.5))
    splats.positions[:, 1] = np.repeat([-1, 1], 30)
    splats.positions[:, ::2] *= 0.5
    others = replace(random_splats(5, 1), opacity_logits=np.full(5, 9, np.float32))
    others.positions[:], others.log_scales[:] = (0, 0, 0), 2  # four make an opaque wall, and one is behind the camera
    others.positions[4], others.log_scales[4] = (0, -100, 0), 4
    kept = Pruner(SplatArrays.joined([splats, others]), [CAMERA], 0.1).pruned(32).positions[:, 1]
    assert (kept < 0.5).all() and -100 in kept


@pytest.mark.parametrize("name", [None, "a.html", "a.glb"])
def test_a_file_fills_its_bytes_and_no_more(trained_project, tmp_path, monkeypatch, name):
    monkeypatch.setattr("nvs.models.splats.pruning._MAX_STEPS", 10)
    output = ["-o", tmp_path / name] if name else []
    result = json.loads(
        invoke(
            "export-splats", "-p", trained_project, "--max-bytes", "60kB" if name else "40kB", *output, "--json"
        ).stdout
    )
    written, most = (tmp_path / name, 60_000) if name else (trained_project / "exports/splat-1-splats.sog", 40_000)
    assert 0.93 * most < written.stat().st_size == result["bytes"] <= most and result["pruned"] > 0


def test_a_budget_that_is_met_changes_nothing_and_one_that_cannot_be_is_refused(tmp_path):
    write_splats(source := tmp_path / "a.ply", random_splats(50), SplatMetadata())
    plain = nvs.export_splats(source, output=tmp_path / "a.sog")
    roomy = nvs.export_splats(source, output=tmp_path / "b.sog", max_splats=50, max_bytes=plain.bytes)
    assert roomy.pruned == 0 and roomy.output.read_bytes() == plain.output.read_bytes()
    with pytest.raises(nvs.NvsError, match=r"needs [\d,]+ bytes for a single splat"):
        nvs.export_splats(source, output=tmp_path / "c.sog", max_bytes=500)
    assert not (tmp_path / "c.sog").exists()


def test_sizes():
    sizes = {"10MB": 10**7, " 1.5 gb ": 15 * 10**8, "500k": 5 * 10**5, "2MiB": 2**21, "77": 77, "9B": 9, 123: 123}
    assert {text: parse_bytes("--max-bytes", text) for text in sizes} == sizes
    for text in ("", "0", -5, "ten", "1,5MB", "1e9", "5 iB", "9" * 5000):
        with pytest.raises(nvs.NvsError, match="such as 10MB"):
            parse_bytes("--max-bytes", text)


def test_the_palettes_error_is_taken_out_of_the_view_and_the_writer_keeps_the_palette(tmp_path):
    splats = random_splats(1000, log_scales=(-3, -2))
    truth, fitted = plain_picture(splats, CAMERA), with_sh_palette(splats, [CAMERA], 0.1)
    scores = []
    for each in (splats, fitted):
        write_splats(tmp_path / "a.sog", each, SplatMetadata())
        scores.append(psnr(plain_picture(read_splats(tmp_path / "a.sog")[0], CAMERA), truth))
    assert scores[1] > max(40, scores[0] + 10)


@pytest.mark.parametrize("suffix", [".sog", ".glb", ".compressed.ply", ".spz", ".ply"])
@pytest.mark.parametrize("antialiased", [False, True])
def test_a_file_from_elsewhere_stands_up_and_looks_the_same_when_converted(tmp_path, suffix, antialiased):
    write_splats(tmp_path / "in.ply", random_splats(200, terms=4, log_scales=(-4, -2)), SplatMetadata(antialiased))
    result = nvs.export_splats(tmp_path / "in.ply", output=tmp_path / f"out{suffix}", up="x")
    before, after = nvs.load(tmp_path / "in.ply", up="x"), nvs.load(result.output)
    assert psnr(after.render(CAMERA).rgb, before.render(CAMERA).rgb) > 40 and result.run is None
    splats, metadata = read_splats(result.output)
    assert (len(splats), metadata.antialiased, metadata.setup) == (200, antialiased, None)
    assert splats.harmonics.shape[1] == (16 if suffix == ".ply" else 4)


def test_our_own_file_keeps_its_cameras_size_and_baking(trained_project, tmp_path):
    write_scale(open_project(trained_project), Scale(0.25))
    first, direct = (nvs.export_splats(project=trained_project, output=tmp_path / name) for name in ("a.ply", "a.glb"))
    converted = nvs.export_splats(first.output, output=tmp_path / "b.glb")
    (ours, stated), (expected, setup) = read_splats(converted.output), read_splats(direct.output)
    for part in ("positions", "log_scales", "opacities", "harmonics"):
        np.testing.assert_allclose(getattr(ours, part), getattr(expected, part), atol=1e-4)
    np.testing.assert_allclose(stated.setup.cameras[3].pose, setup.setup.cameras[3].pose, atol=1e-5)
    box = nvs.export_splats(first.output, output=tmp_path / "c.glb", frame="source", bounds=(0.1, -9, -9, 9, 9, 9))
    positions = read_splats(first.output)[0].positions
    np.testing.assert_allclose(read_splats(box.output)[0].positions, positions[positions[:, 0] >= 0.1], atol=1e-5)


def test_converting_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_splats(tmp_path / "in.ply", random_splats(40, terms=1), SplatMetadata())
    said = invoke("export-splats", "in.ply", "-o", "page.html", "--up", "z").stdout
    assert f"Wrote page.html: 40 splats, {(tmp_path / 'page.html').stat().st_size / 1000:.1f} kB." in said
    assert suggested(said) == [["view", "in.ply", "--up", "z"]]
    assert read_page(tmp_path / "page.html")[1]["antialiased"] is False
    for words, message in [
        ((), "Name the file"),
        (("-o", "in.ply", "--force"), "is an input"),
        (("-o", "a.sog", "--object"), "needs a project"),
    ]:
        assert message in invoke("export-splats", "in.ply", *words, status=1).stderr
    assert "put -o before it" in invoke("export-splats", "new.sog", status=1).stderr


def test_a_conversion_says_where_it_moves_map_coordinates_from(tmp_path):
    splats = random_splats(40, terms=1)
    splats.positions[:] += (50_000, -3000, 10)
    write_splats(file := tmp_path / "in.ply", splats, SplatMetadata())
    with collected_notes() as notes:
        moved = read_splats(nvs.export_splats(file, output=tmp_path / "a.ply").output)[0]
    origin = np.array(re.search(r"Its point (\S+) becomes the origin", notes[-1])[1].split(","), float)
    np.testing.assert_allclose(moved.positions + origin, read_splats(file)[0].positions, rtol=0, atol=1e-5)
    with pytest.raises(nvs.NvsError, match="Leave out --frame source"):
        nvs.export_splats(file, output=tmp_path / "a.ply", frame="source")


@pytest.mark.parametrize("frame", ["upright", "source"])
def test_a_box_that_misses_a_file_is_answered_with_one_that_does_not(tmp_path, frame):
    splats = random_splats(200, terms=1)
    splats.positions[:] += (5, 10, 20)
    write_splats(file := tmp_path / "in.ply", splats, SplatMetadata())
    with pytest.raises(nvs.NvsError, match="No splat lies") as refusal:
        nvs.export_splats(file, output=tmp_path / "a.ply", frame=frame, bounds=(0, 0, 0, 1, 1, 1))
    offered = [float(each) for each in re.search(r"--bounds (\S+\d)", str(refusal.value))[1].split(",")]
    assert 180 < nvs.export_splats(file, output=tmp_path / "a.ply", frame=frame, bounds=offered).splats < 200


def test_a_file_without_cameras_is_pruned_for_views_from_below_and_above_too(tmp_path):
    write_splats(tmp_path / "in.ply", random_splats(40, terms=1), SplatMetadata())
    views = SplatSource.of_file(tmp_path / "in.ply", None).pruning_views()[0]
    elevations = np.degrees([-np.arcsin(camera.forward[2]) for camera in views])
    assert elevations.min() < -10 and elevations.max() > 50
