"""Exported meshes: against true depth, an exact scene and held-out photos, and in other people's programs."""

import json

import numpy as np
from PIL import Image

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import measure, nvs
from tests.benchmarks.splat_files import node_modules, program, psnr, screenshots

_VALIDATE = """const [modules, file] = process.argv.slice(1);
require(`${modules}/gltf-validator`).validateBytes(new Uint8Array(require("fs").readFileSync(file)))
  .then((report) => console.log(JSON.stringify(report.issues)));"""


def lego_mesh(bench, folder, *, row, method, least_on_surface, most_stray):
    common, mesh = ("-p", folder.with_name(row) / "project", "--device", bench.device), folder / "mesh.ply"
    exported = nvs("export-mesh", "--method", method, "--frame", "source", "-o", mesh, *common)
    score = bench.scorer.score("mesh", mesh, bench.data / "lego")
    return [
        Figure("on the surface, %", score.get("on_surface_pct"), at_least=least_on_surface),
        Figure("stray, %", score.get("stray_pct"), at_most=most_stray),
        Figure("faces", exported.result["faces"], at_most=1_000_000),
        Figure("wall time, s", exported.seconds),
        Figure("peak memory, GB", exported.peak_gb),
    ]


def lego_surface(bench, folder, *, method, least_on_surface):
    common = ("-p", folder / "project", "--device", bench.device)
    nvs("process", bench.data / "lego", "-p", folder / "project")
    trained = nvs("train", "--method", method, "--surface", *common)
    return [
        Figure("training loop, s", trained.result["seconds"], note=f"{trained.result['steps']:,} steps"),
        Figure("held-out PSNR, dB", nvs("eval", *common).result["psnr"]),
        *lego_mesh(bench, folder, row=folder.name, method="tsdf", least_on_surface=least_on_surface, most_stray=0.7),
    ]


def demo_surface(bench, folder):
    """From the photos alone, so with COLMAP's errors."""
    import trimesh

    from nvs.synthetic.still_life import write_photos
    from tests.benchmarks.exact_surface import distances, project_to_scene

    common = ("-p", folder / "project", "--device", bench.device)
    write_photos(folder / "photos")
    nvs("process", folder / "photos", "-p", folder / "project")
    trained = nvs("train", "--surface", *common)
    nvs("export-mesh", "--frame", "source", "-o", folder / "mesh.glb", *common)
    mesh = trimesh.load_mesh(folder / "mesh.glb", process=False).apply_transform(project_to_scene(folder / "project"))
    (_, there), (_, back) = distances(mesh)
    return [
        Figure("training loop, s", trained.result["seconds"], note=f"{trained.result['steps']:,} steps"),
        Figure("mesh to truth, footprints", there.mean(), at_most=1, note=f"median {np.median(there):.2f}"),
        Figure("truth to mesh, footprints", back.mean(), at_most=1, note=f"median {np.median(back):.2f}"),
    ]


def default_export(bench, folder, *, row):
    """It leaves mesh.glb."""
    common, mesh = ("-p", folder.with_name(row) / "project", "--device", bench.device), folder / "mesh.glb"
    allowed, usual = bench.yardstick.scaled(3 * 60), nvs("export-mesh", "-o", mesh, *common)
    finest = nvs("export-mesh", "--resolution", 1024, "-o", folder / "finest.glb", *common)
    issues = measure([program("node"), "-e", _VALIDATE, node_modules(), mesh]).result
    made = "{faces:,} faces, resolution {resolution}, texture {texture_size}".format(**usual.result)
    return [
        Figure("wall time, s", usual.seconds, at_most=allowed, note=made),
        Figure("peak memory, GB", usual.peak_gb, at_most=3),
        Figure("its own PSNR, dB", usual.result["psnr"], note=f"on {usual.result['coverage']:.0%} of the pixels"),
        Figure("glTF validator's errors and warnings", issues["numErrors"] + issues["numWarnings"], at_most=0),
        Figure("--resolution 1024, s", finest.seconds),
        Figure("--resolution 1024, GB", finest.peak_gb, at_most=8),
    ]


def lego_texture(bench, folder, *, row):
    """The cameras and photos are read from the dataset, so a mesh that is turned or tinted scores badly."""
    from nvs.geometry.camera import Camera

    dataset, modules, scores = json.loads((bench.data / "lego/transforms_test.json").read_text()), node_modules(), []
    for frame in dataset["frames"]:
        photo = np.array(Image.open(bench.data / f"lego/{frame['file_path']}.png")) / 255
        side = len(photo)
        focal = side / 2 / np.tan(dataset["camera_angle_x"] / 2)
        camera = Camera(side, side, focal, focal, side / 2, side / 2, np.array(frame["transform_matrix"]))
        (picture,) = screenshots(folder, modules, camera, (1, 1, 1), [(folder.with_name(row) / "mesh.glb", {})])
        scores.append(psnr(picture, 1 + (photo[..., :3] - 1) * photo[..., 3:]))
    return [Figure("drawn by three.js, dB", np.mean(scores), at_least=25, note=f"{len(scores)} held-out views")]
