import json

import numpy as np
import pytest
import trimesh

from nvs.api.export_mesh import export_mesh
from nvs.errors import NvsError
from nvs.synthetic.still_life import still_life
from tests.cli.running import invoke
from tests.kernels.gpu.watchers import no_default_device
from tests.support.exact_model import ExactModel, ExactVolume, soft_edge
from tests.support.exact_run import exact_run, exact_views, serve

MODEL = ExactModel(still_life(backdrop=False))
PROJECT_TO_MAP = trimesh.transformations.compose_matrix(angles=(1, 2, 3), translate=(412345.6, 5412345.6, 300))


@pytest.fixture
def run(tmp_path, monkeypatch):
    run = exact_run(MODEL, tmp_path, exact_views(MODEL, tmp_path, 8), source_to_project=np.linalg.inv(PROJECT_TO_MAP))
    serve(monkeypatch, "export_mesh", run, MODEL)
    return run


@pytest.mark.parametrize("frame", ["upright", "source"])
@pytest.mark.parametrize("name", [None, "a.PLY", "a.obj"])
def test_each_format_stands_in_its_frame(run, tmp_path, name, frame):
    result = export_mesh(output=name and tmp_path / name, resolution=48, frame=frame)
    assert result.output == tmp_path / (name or "exports/exact.glb")
    mesh = trimesh.load_mesh(result.output, process=False)
    assert (len(mesh.vertices), len(mesh.faces)) == (result.vertices, result.faces)
    points = mesh.vertices
    if frame == "source":
        points = trimesh.transform_points(points, np.linalg.inv(PROJECT_TO_MAP))
    elif name != "a.PLY":
        points = points[:, [0, 2, 1]] * (1, -1, 1)
    assert np.percentile(MODEL.scene.distance(points), 95) < result.voxel_size


def test_marching_cubes_reports_a_level_that_repeats_the_mesh(run, monkeypatch):
    assert export_mesh(resolution=32).level is None
    serve(monkeypatch, "export_mesh", run, ExactVolume(MODEL.scene, soft_edge(20)))
    chosen = export_mesh(method="marching-cubes", resolution=48)
    written = chosen.output.read_bytes()
    assert chosen.method == "marching-cubes" and 10 < chosen.level < 30
    assert export_mesh(method="marching-cubes", resolution=48, level=chosen.level) == chosen
    assert chosen.output.read_bytes() == written


def test_marching_cubes_needs_a_scalar_field(run):
    with pytest.raises(NvsError, match="Use --method tsdf"):
        export_mesh(method="marching-cubes")


def test_the_projects_points_are_not_written_over(run, tmp_path):
    (tmp_path / "points.ply").write_text("points")
    with pytest.raises(NvsError, match="project's own points"):
        export_mesh(output=tmp_path / "points.ply")
    assert (tmp_path / "points.ply").read_text() == "points"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "poisson"}, "tsdf, marching-cubes"),
        ({"level": 5}, "add --method marching-cubes"),
        ({"method": "marching-cubes", "level": float("nan")}, "finite number"),
        ({"method": "marching-cubes", "level": "high"}, "finite number"),
        ({"frame": "world"}, "upright, source"),
        ({"resolution": 4096}, "from 32 to 1024"),
        ({"output": "a.stl"}, ".glb, .obj, .ply"),
    ],
)
def test_bad_arguments_are_refused_before_a_project_is_opened(tmp_path, arguments, message):
    with pytest.raises(NvsError, match=message):
        export_mesh(project=tmp_path / "absent", **arguments)


def test_trained_splats_are_meshed_by_marching_cubes_from_the_command_line(trained_project):
    options = [
        "export-mesh",
        "-p",
        trained_project,
        "--method",
        "marching-cubes",
        "--resolution",
        48,
        "--device",
        "cpu",
    ]
    with no_default_device():
        result = json.loads(invoke(*options, "--json").stdout)
    assert len(trimesh.load_mesh(result["output"], process=False).faces) == result["faces"] > 1000
    lower = f"{result['level'] / 2:g}"
    assert f"and level {lower}." in invoke(*options, "--level", lower).stdout
