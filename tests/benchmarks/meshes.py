"""Exported meshes: against true depth, an exact scene and held-out photos, and in other people's programs."""

import json

import numpy as np

from tests.benchmarks.figures import Figure, no_slower
from tests.benchmarks.measuring import CURRENT, measure, nvs, peak, program
from tests.benchmarks.scoring import mesh_against_depth, psnr, read_image
from tests.benchmarks.splat_files import node_modules, screenshots

_VALIDATE = """const [modules, file] = process.argv.slice(1);
require(`${modules}/gltf-validator`).validateBytes(new Uint8Array(require("fs").readFileSync(file)))
  .then((report) => console.log(JSON.stringify(report.issues)));"""


def lego_mesh(bench, folder, *, row, method, min_on_surface, max_stray):
    common, mesh = ("-p", folder.with_name(row) / "project", "--device", bench.device), folder / "mesh.ply"
    exported = nvs("export-mesh", "--method", method, "--frame", "source", "-o", mesh, *common)
    on_surface, stray = mesh_against_depth(mesh, bench.data / "lego")
    return [
        Figure("on the surface, %", on_surface, at_least=min_on_surface),
        Figure("stray, %", stray, at_most=max_stray),
        Figure("faces", exported.result["faces"], at_most=1_000_000),
        Figure("wall time, s", exported.seconds),
        Figure("peak memory, GB", exported.peak_gb),
    ]


def lego_surface(bench, folder, *, method, min_on_surface):
    common = ("-p", folder / "project", "--device", bench.device)
    nvs("process", bench.data / "lego", "-p", folder / "project")
    trained = nvs("train", "--method", method, "--surface", *common)
    return [
        Figure("training loop, s", trained.result["seconds"], note=f"{trained.result['steps']:,} steps"),
        Figure("held-out PSNR, dB", nvs("eval", *common).result["psnr"]),
        *lego_mesh(bench, folder, row=folder.name, method="tsdf", min_on_surface=min_on_surface, max_stray=0.7),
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
    """This leaves mesh-0.glb for the texture row."""
    validate = program("node"), "-e", _VALIDATE, node_modules()

    def export(version, name, *options):
        common = "-p", version.project(folder.with_name(row)), "--device", bench.device
        return version.nvs("export-mesh", "-o", version.folder(folder) / f"mesh-{name}.glb", *options, *common)

    new, old = bench.interleave(export, 2)
    usual, finest = new[0], export(CURRENT, "finest", "--resolution", 1024)
    issues = measure([*validate, folder / "mesh-0.glb"]).result
    made = "{faces:,} faces, resolution {resolution}, texture {texture_size}".format(**usual.result)
    return [
        no_slower("wall time, s", new, old),
        Figure("peak memory, GB", peak(*new), at_most=3, note=made),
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
        photo = read_image(bench.data / f"lego/{frame['file_path']}.png")
        side = len(photo)
        focal = side / 2 / np.tan(dataset["camera_angle_x"] / 2)
        camera = Camera(side, side, focal, focal, side / 2, side / 2, np.array(frame["transform_matrix"]))
        (picture,) = screenshots(folder, modules, camera, (1, 1, 1), [(folder.with_name(row) / "mesh-0.glb", {})])
        scores.append(psnr(picture, photo))
    return [Figure("drawn by three.js, dB", np.mean(scores), at_least=25, note=f"{len(scores)} held-out views")]
