"""`light-field` on a generated grid of cameras, through the public functions."""

import cv2
import numpy as np

import nvs
from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.synthetic import materials
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Cuboid
from tests.support.scenes import cards, write_source

SPACING = 0.08
CARD_DEPTHS = 2.0, 3.4, 4.99  # of the two cards that face the cameras squarely, and of the wall


def grid_camera(width, column, row, ahead=0.0):
    """It stands in the plane y = 0 unless it is `ahead`, and faces +Y."""
    place = np.array([SPACING * column, ahead, SPACING * row])
    return Camera(width, 3 * width // 4, width, width, width / 2, 3 * width // 8, look_at(place, place + np.eye(3)[1]))


def light_field_of(scene, folder, width, side, device="cpu"):
    """Photograph the scene from `side` x `side` places about the origin, and load the light field."""
    steps = np.arange(side) - (side - 1) / 2
    cameras = [grid_camera(width, column, row) for row in steps for column in steps]
    source = write_source(folder / "grid", cameras, (scene.picture(each)[..., :3] for each in cameras))
    nvs.process(source, project=folder / "project")
    nvs.train(method="light-field", project=folder / "project", device=device)
    return nvs.load(project=folder / "project", device=device)


def psnr_at_the_focal_plane(folder, width, side, device="cpu"):
    """For each card's depth: the PSNR of what lies there when in focus, and when the focus is at the furthest other.

    The view lies between the photos, and off their plane. Pixels beside an edge, which some nodes miss, do not count.
    """
    scene, camera = cards(1.5 / width), grid_camera(width, 0.3, -0.35, 0.05)
    field, truth, depth = (
        light_field_of(scene, folder, width, side, device),
        scene.picture(camera),
        scene.surface(camera).depth,
    )
    margin, rows = np.ones((2 * (width // 40) + 1,) * 2, np.uint8), []
    for focus in CARD_DEPTHS:
        counted = cv2.erode((np.abs(depth + 0.05 - focus) < 0.005).view(np.uint8), margin, borderValue=0) > 0
        assert counted.mean() > 0.01
        wrong = max(CARD_DEPTHS, key=lambda other: abs(1 / other - 1 / focus))
        errors = (field.render(field.from_source(camera), focus=each).rgb - truth[..., :3] for each in (focus, wrong))
        rows.append([-10 * np.log10(np.mean(each[counted] ** 2)) for each in errors])
    return np.array(rows)


def sharpest_depths(folder, width, side, focuses, device="cpu"):
    """On a wall that recedes across the picture: the depth of the column that keeps most contrast at each focus."""
    wall = Cuboid((0, 3, 0), (9, 0.001, 9), 50)
    scene = SyntheticScene([Solid(wall, lambda points: materials.terrazzo(points / 3), 3 / width)])
    field, camera = light_field_of(scene, folder, width, side, device), grid_camera(width, 0.1, 0.1)

    def contrast(image):
        energy = np.square(np.diff(image[width // 8 : -width // 8, :, :3], axis=0)).mean((0, 2))
        return cv2.GaussianBlur(energy[None], (0, 0), width / 50)[0]

    truth, depths = contrast(scene.picture(camera)), scene.surface(camera).depth[camera.height // 2]
    drawn = (field.render(field.from_source(camera), focus=focus, aperture=1).rgb for focus in focuses)
    return np.array([depths[(contrast(each) / truth).argmax()] for each in drawn])
