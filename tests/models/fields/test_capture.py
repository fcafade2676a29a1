"""What a field takes from the capture: pixels, the hull and the scene box."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from nvs.models.fields.pixel_pool import PixelPool
from nvs.models.fields.visual_hull import visual_hull
from nvs.models.method import TrainingSet
from nvs.models.rays import generate_rays, pixel_angle
from nvs.project.photos import PhotoCache
from nvs.project.views import View
from nvs.synthetic.still_life import photo_cameras, still_life

SCENE, CAMERAS = still_life(backdrop=False), photo_cameras(12, (64, 48))


def surface_points(camera):
    depth = SCENE.surface(camera).depth
    return (camera.position + camera.directions(camera.pixel_centres()) * depth[..., None])[depth > 0]


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """Red is 4 x the column, green 4 x the row, and blue the view. Alpha is the scene's silhouette."""
    folder, made = tmp_path_factory.mktemp("coded"), []
    for index, camera in enumerate(CAMERAS):
        planes = [*(4 * np.indices((48, 64))[::-1]), np.full((48, 64), index), 255 * (SCENE.surface(camera).depth > 0)]
        Image.fromarray(np.stack(planes, -1).astype(np.uint8)).save(folder / f"{index}.png")
        made.append(View(f"{index}.png", camera, folder / f"{index}.png"))
    return made


def pixels_of(views, points, count):
    pool = PixelPool(
        TrainingSet(PhotoCache(views, torch.device("cpu")), points, np.zeros_like(points), True), (0.05, 0.02, 0.01), 0
    )
    pool.next_batch(count)
    return pool.pixels(0)


def rays_of(pixels):
    poses = torch.from_numpy(np.stack([camera.pose for camera in CAMERAS], -1)).float()
    return generate_rays(poses[..., pixels.views], pixels.coords, pixels.pixel_angles)


def test_each_ray_goes_through_the_pixels_whose_mean_it_carries(views, tmp_path):
    Image.fromarray(np.tile(np.arange(64) >= 30, (48, 1))).save(tmp_path / "mask.png")
    pixels = pixels_of([replace(view, mask_path=tmp_path / "mask.png") for view in views], np.empty((0, 3)), 6000)
    rays, sides = rays_of(pixels), (pixels.pixel_angles / pixel_angle(CAMERAS[0])).round()
    assert set(sides.tolist()) == {1, 2, 4, 8}
    assert pixels.views.bincount().tolist() == [500] * 12
    for index, camera in enumerate(CAMERAS):
        own = (pixels.views == index) & (pixels.alpha == 1)
        places, _ = camera.project((rays.origins + rays.directions)[:, own].T.numpy())
        assert np.allclose(pixels.color[:2, own].T * 255 / 4 + 0.5, places, atol=1e-2)
        assert np.allclose(pixels.color[2, own] * 255, index, atol=1e-3)
        assert np.array_equal(pixels.mask[own] > 0, places[:, 0] - sides[own].numpy() / 2 > 29.9)
        assert np.allclose(pixels.squared_radii[own], ((places - (32, 24)) ** 2).sum(1) / 40**2, atol=1e-3)


def test_sparse_depths_end_on_the_visible_surface_although_most_points_are_hidden(views):
    pixels = pixels_of(views, np.concatenate([surface_points(camera)[::3] for camera in CAMERAS]), 20_000)
    guided, errors = pixels.sparse_depth > 0, []
    ends = (rays_of(pixels).origins + rays_of(pixels).directions * pixels.sparse_depth).T.numpy()
    for index, camera in enumerate(CAMERAS):
        places, depths = camera.project(ends[guided & (pixels.views == index)])
        errors += list(np.abs(SCENE.surface(camera).depth[*places[:, ::-1].astype(int).T] / depths - 1))
    assert len(errors) > 1000
    assert np.mean(np.array(errors) < 0.07) > 0.85


@pytest.mark.parametrize("faulty", [False, True])
def test_the_hull_holds_the_whole_object_and_not_much_more(views, tmp_path, faulty):
    points = np.concatenate([surface_points(camera) for camera in CAMERAS])
    if faulty:  # one mask has lost its top half, and every pose is most of a degree out
        Image.fromarray(views[0].read_picture() * (np.arange(48) > 24)[:, None, None]).save(tmp_path / "cut.png")
        turn = np.eye(4)
        turn[:3, :3] = Rotation.from_euler("xy", [0.6, 0.6], degrees=True).as_matrix()
        views = [replace(view, camera=view.camera.at(view.camera.pose @ turn)) for view in views]
        views[0] = replace(views[0], picture_path=tmp_path / "cut.png")
    hints = np.concatenate([points[np.abs(points).max(1) < 0.5], points[::50] * 3])  # the middle only, and strays
    hull = visual_hull(PhotoCache(views, torch.device("cpu")), hints, 64)
    x, y, z = ((points - hull.center) / hull.radius * 32 + 32).astype(int).T
    assert hull.cells[z, y, x].all()
    assert hull.radius < 1.6  # the plinth's is 1
    assert hull.cells.mean() < 0.5


def test_alpha_that_hides_only_the_sky_gives_no_hull(views, tmp_path):
    picture = np.full((48, 64, 4), 255, np.uint8)
    picture[:6] = 0
    Image.fromarray(picture).save(tmp_path / "sky.png")
    photos = PhotoCache([replace(view, picture_path=tmp_path / "sky.png") for view in views], torch.device("cpu"))
    assert visual_hull(photos, surface_points(CAMERAS[0]), 64) is None
