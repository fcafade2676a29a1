import numpy as np
import pytest

import nvs
from nvs.project.directory import open_project
from tests.cli.running import invoke
from tests.support.scenes import facing_cameras, write_source

# as RegNeRF's and FreeNeRF's experiments list them
TESTED = [1, 2, 9, 10, 11, 12, 14, 15, 23, 24, 26, 27, 29, 30, 31, 32, 33, 34, 35, 41, 42, 43, 45, 46, 47]


def scan(folder, count):
    return write_source(folder, facing_cameras(count, 24), np.random.default_rng(0).random((count, 18, 24, 3)))


@pytest.mark.parametrize(
    ("count", "split", "inputs"),
    [(49, "dtu-1", [25]), (49, "dtu-3", [22, 25, 28]), (64, "dtu-9", [0, 8, 13, 22, 25, 28, 40, 44, 48])],
)
def test_dtus_split_trains_on_its_inputs_and_scores_its_test_views(tmp_path, count, split, inputs):
    project = tmp_path / "project"
    assert invoke("process", scan(tmp_path / "scan", count), "--split", split, "-p", project).exit_code == 0
    splits = {int(view.name[:3]): view.split for view in open_project(project).views}
    assert splits == dict.fromkeys(inputs, "train") | dict.fromkeys(TESTED, "test")
    assert nvs.train(method="warp", project=project, device="cpu").held_out == 25
    assert [int(score.name[:3]) for score in nvs.eval(project=project, device="cpu").per_view] == TESTED


def test_a_scan_that_lacks_a_view_is_refused_since_its_numbers_would_shift(tmp_path):
    source = scan(tmp_path / "scan", 50)
    with pytest.raises(nvs.NvsError, match="all 49 or 64"):
        nvs.process(source, project=tmp_path / "project", split="dtu-3")
    (source / "007.png").unlink()
    with pytest.raises(nvs.NvsError, match="49 that can be used, and 1 that cannot"):
        nvs.process(source, project=tmp_path / "project", split="dtu-3")
    with pytest.raises(nvs.NvsError, match="Choose one of: dtu-1"):
        nvs.process(source, project=tmp_path / "project", split="dtu-4")
