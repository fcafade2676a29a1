"""Panoramas, fisheyes, mixed cameras and video, through the real COLMAP and against exact cameras."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from nvs.api.process import process
from nvs.capture.images.panoramas import wraps_round
from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.geometry.poses import fit_similarity, transform_poses
from nvs.project.directory import open_project
from nvs.project.runs import held_out_names
from nvs.synthetic.still_life import photo_cameras, still_life
from tests.capture import datasets
from tests.capture.datasets import ask_pycolmap, look_at, ring, save, sky, sky_error
from tests.formats.samples import write_video

WALLS = cv2.resize(np.random.default_rng(0).random((6 * 40, 40, 3)), None, fx=8, fy=8, interpolation=cv2.INTER_CUBIC)
ROOM_POSES = [look_at((x / 8, np.sin(x) / 4, x / 40), (np.sin(x / 4), 2, x / 40)) for x in range(-4, 4)]


def room(pose, rays):
    """What rays [H, W, 3] in a camera's axes show of a blotched cube that reaches from -1 to 1."""
    rays = rays @ pose[:3, :3].T
    reaches = (np.sign(rays) - pose[:3, 3]) / np.where(rays == 0, 1e-12, rays)
    axis = np.where(reaches > 0, reaches, np.inf).argmin(-1)[..., None]
    hits = pose[:3, 3] + np.take_along_axis(reaches, axis, -1) * rays
    x, y = np.moveaxis(np.take_along_axis(hits, (axis + np.array([1, 2])) % 3, -1) * 159 + 159.5, -1, 0)
    wall = 2 * axis[..., 0] + (np.take_along_axis(hits, axis, -1)[..., 0] > 0)
    colors = cv2.remap(WALLS, x.astype(np.float32), (y + 320 * wall).astype(np.float32), cv2.INTER_LINEAR)
    return np.rint(255 * colors.clip(0, 1)).astype(np.uint8)


def sphere_rays(width):
    right, up = np.meshgrid(np.arange(width) + 0.5 - width / 2, width / 4 - 0.5 - np.arange(width // 2))
    right, up = 2 * np.pi / width * right, 2 * np.pi / width * up
    return np.dstack([np.sin(right) * np.cos(up), np.sin(up), -np.cos(right) * np.cos(up)])


def poses_in_room(project, owners):
    """The views' poses, given which of ROOM_POSES each was taken from."""
    poses = np.array([view.camera.pose for view in project.views])
    similarity = fit_similarity(poses[:, :3, 3], np.array(ROOM_POSES)[owners, :3, 3])
    assert similarity[2, 2] > 0.995 * np.linalg.norm(similarity[2, :3])  # it stands upright
    return transform_poses(similarity, poses)


def room_error(project, owners):
    """The worst mean difference between a view and what its camera would see."""
    errors = []
    for view, pose in zip(project.views, poses_in_room(project, owners), strict=True):
        rays = view.camera.at(np.eye(4)).directions(view.camera.pixel_centres())
        errors.append(np.abs(room(pose, rays).astype(int) - view.read_picture()).mean())
    return max(errors)


@pytest.mark.parametrize("kind", ["transforms", "colmap"])
def test_posed_panoramas_become_views_that_show_what_they_face(tmp_path, kind):
    source, names, poses = tmp_path / "source", ["a.png", "b.png"], datasets.random_motion(0) @ ring(2)
    for name, pose in zip(names, poses, strict=True):
        save(source / "images" / name, np.rint(sky(sphere_rays(400) @ pose[:3, :3].T)).astype(np.uint8))
    if kind == "colmap":
        datasets.write_colmap_text(source / "sparse", poses, names)
        (source / "sparse/cameras.txt").write_text("7 EQUIRECTANGULAR 800 400 800 400\n")
    else:
        frames = [
            {"file_path": f"images/{n}", "transform_matrix": p.tolist()} for n, p in zip(names, poses, strict=True)
        ]
        (source / "transforms.json").write_text(json.dumps({"camera_model": "EQUIRECTANGULAR", "frames": frames}))
    project = open_project(process(source, project=tmp_path / "project").project)
    assert [view.name for view in project.views] == [f"{stem}_{face}.png" for stem in "ab" for face in range(8)]
    assert sky_error(project)[0] < 0.7
    assert held_out_names(project, 2) == [view.name for view in project.views[:8]]
    cameras = [view.camera for view in project.views[:8]]
    rays = sphere_rays(64)[7:-7].reshape(-1, 3) @ (project.source_to_project @ poses[0])[:3, :3].T
    assert np.any([camera.sees(camera.position + rays) for camera in cameras], 0).all()  # to 50 degrees up and down


def test_only_a_panorama_wraps_round():
    camera = photo_cameras(30, (256, 128))[0]
    assert wraps_round(room(ROOM_POSES[0], sphere_rays(512)))
    assert not wraps_round(room(ROOM_POSES[0], camera.at(np.eye(4)).directions(camera.pixel_centres())))
    assert not any(wraps_round(255 * still_life(backdrop).picture(camera)) for backdrop in (True, False))


def test_untagged_panoramas_are_recognised_and_posed(tmp_path):
    for number, pose in enumerate(ROOM_POSES[::2]):
        save(tmp_path / f"source/{number}.jpg", room(pose, sphere_rays(800)))
    save(tmp_path / "source/strip.jpg", np.zeros((20, 90), np.uint8), xmp=b'GPano:ProjectionType="cylindrical"')
    result = process(tmp_path / "source", project=tmp_path / "project")
    assert (result.views, list(result.left_out)) == (32, ["strip.jpg"])
    assert room_error(open_project(result.project), np.arange(32) // 8 * 2) < 6
    code = "model = pycolmap.Reconstruction(sys.argv[1])\nmodel.update_point_3d_errors()\n"
    assert 0 < ask_pycolmap(code + "answer = model.compute_mean_reprojection_error()", result.project / "colmap") < 1


def test_fisheye_photos_are_posed_and_straightened(tmp_path):
    plane = Camera(400, 300, 140, 140, 200, 150, np.eye(4)).directions(np.dstack(np.mgrid[:300, :400][::-1]) + 0.5)
    angle = np.linalg.norm(plane[..., :2], axis=-1, keepdims=True)
    for number, pose in enumerate(ROOM_POSES):
        rays = np.dstack([plane[..., :2] / angle * np.sin(angle), -np.cos(angle)])
        save(tmp_path / f"source/{number}.png", room(pose, rays))
    project = open_project(process(tmp_path / "source", project=tmp_path / "project", lens="fisheye").project)
    assert project.views[0].camera.fx == pytest.approx(140, rel=0.02)
    assert room_error(project, np.arange(8)) < 6


def test_cameras_zooms_formats_and_shapes_mix_and_gps_gives_metres(tmp_path):
    """They see little but one wall, which leaves their focal lengths to EXIF."""
    places, lenses = 40 * np.array(ROOM_POSES)[:, :3, 3], [(400, 300, 24), (300, 400, 24), (400, 300, 33)]
    for number, (pose, place) in enumerate(zip(ROOM_POSES, datasets.earth_coordinates(places), strict=True)):
        width, height, millimetres = lenses[number % 3]
        camera = Camera(width, height, *[millimetres * 500 / 43.27] * 2, width / 2, height / 2, np.eye(4))
        exif = datasets.gps_exif(*place)
        exif.get_ifd(0x8769)[0xA405] = millimetres
        pixels = room(pose, camera.directions(camera.pixel_centres()))
        save(tmp_path / f"source/{number}{('.webp', '.JPG')[number % 2]}", pixels, exif=exif)
    result = process(tmp_path / "source", project=tmp_path / "project")
    project = open_project(result.project)
    np.testing.assert_allclose(poses_in_room(project, np.arange(8)), ROOM_POSES, atol=0.08)
    np.testing.assert_allclose([view.camera.fx for view in project.views[:3]], (277.3, 277.3, 381.3), rtol=0.05)
    found = np.array([view.camera.position for view in project.views])
    np.testing.assert_allclose(found - found.mean(0), places - places.mean(0), atol=1)
    assert result.in_metres and project.gps_origin is None
    before = datasets.snapshot(project.root)
    assert not any(b"46.8" in before[name] or b"46.79" in before[name] for name in ("nvs.json", "report.txt"))
    assert process(tmp_path / "source", project=project.root, gps=True) == replace(result, reprojection_error=None)
    assert {name for name, content in datasets.snapshot(project.root).items() if content != before[name]} == {
        "nvs.json"
    }
    origin = datasets.earth_coordinates([(places - found).mean(0)])[0]
    misses = np.array(list(open_project(project.root).gps_origin.values())) - origin
    assert np.all(np.abs(misses) < (1e-5, 1e-5, 1))
    with pytest.raises(NvsError, match="other options"):
        process(tmp_path / "source", project=project.root, gps=True, max_size=100)
    assert not any(Image.open(view.picture_path).getexif() for view in project.views)


def test_a_turned_video_is_posed_with_its_masks(tmp_path):
    camera = Camera(400, 300, 200, 200, 200, 150, np.eye(4))
    frames = [room(pose, camera.directions(camera.pixel_centres())) for pose in ROOM_POSES]
    write_video(str(tmp_path / "a.MOV"), map(np.rot90, frames), rotation=(-90, False))
    save(
        tmp_path / "masks/frame_000002.png", np.tile(np.uint8([0, 255, 255, 255]), (3, 1)).repeat(100, 0).repeat(100, 1)
    )
    result = process(tmp_path / "a.MOV", project=tmp_path / "project", masks=tmp_path / "masks")
    project = open_project(result.project)
    assert (result.kind, result.width, result.height) == ("video", 400, 300)
    assert len(list(result.project.glob("frames/frame_*.jpg"))) == 8
    np.testing.assert_allclose(poses_in_room(project, np.arange(8)), ROOM_POSES, atol=0.05)
    assert [round(view.read_mask().mean(), 2) for view in project.views[1:3]] == [1, 0.75]
    code = "answer = min(p.xy[0] for i in pycolmap.Reconstruction(sys.argv[1]).images.values() for p in i.points2D"
    assert ask_pycolmap(code + " if '2' in i.name)", result.project / "colmap") > 98  # no feature under the mask
