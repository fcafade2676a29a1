"""A striped ball beside a glossy one, as a Blender scene. One needs fine detail, the other the direction of view."""

import json

import numpy as np
from PIL import Image

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at

_CENTRES, _RADIUS = np.array([[-0.55, 0, 0], [0.55, 0, 0]]), 0.5
_DISTANCE, _FOCAL = 4.0, 1.6  # the latter in widths
_RAYS = 256  # across a picture, whatever its size
_LAMP = np.array([0.36, -0.48, 0.8])


def picture(camera):
    """uint8 [H, W, 4], with straight alpha."""
    fine = camera.resized(_RAYS, _RAYS)
    rays = fine.directions(fine.pixel_centres())
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    shown, nearest = np.zeros((_RAYS, _RAYS, 4)), np.full((_RAYS, _RAYS), np.inf)
    for centre, paint in zip(_CENTRES, (_striped, _glossy), strict=True):
        along = rays @ (centre - camera.position)
        squared = _RADIUS**2 - np.sum((centre - camera.position) ** 2) + along**2
        distances = along - np.sqrt(squared.clip(0))
        hit = (squared > 0) & (distances < nearest)
        normals = (camera.position + rays[hit] * distances[hit, None] - centre) / _RADIUS
        shown[hit, :3], shown[hit, 3], nearest[hit] = paint(normals, rays[hit]).clip(0, 1), 1, distances[hit]
    step = _RAYS // camera.width
    mean = shown.reshape(camera.height, step, camera.width, step, 4).mean((1, 3))
    mean[..., :3] /= mean[..., 3:].clip(1e-9)
    return np.rint(255 * mean).astype(np.uint8)


def _striped(normals, _):
    stripes = 0.5 + 0.5 * np.tanh(2 * np.sin(20 * normals @ (0.6, 0, 0.8)))[:, None]
    return stripes * (0.9, 0.2, 0.1) + (1 - stripes) * (0.95, 0.9, 0.6)


def _glossy(normals, rays):
    mirrored = rays - 2 * (rays * normals).sum(1, keepdims=True) * normals
    return (0.1, 0.2, 0.5) + 0.9 * (mirrored @ _LAMP).clip(0)[:, None] ** 4


def write_balls(folder, sides=(64,), counts=(48, 8)):
    """So many views to train on and to test on, each at every one of the `sides`."""
    for split, count, phase in zip(("train", "test"), counts, (0, 1), strict=True):
        frames = []
        (folder / split).mkdir(parents=True)
        for index in range(count):
            turn, height = 2.39996 * index + phase, 0.1 + 0.8 * (index + 0.5) / count
            place = np.array([np.cos(turn), np.sin(turn), 0]) * np.sqrt(1 - height**2) + (0, 0, height)
            camera = Camera(2, 2, 2 * _FOCAL, 2 * _FOCAL, 1, 1, look_at(_DISTANCE * place, np.zeros(3)))
            for side in sides:
                Image.fromarray(picture(camera.resized(side, side))).save(folder / f"{split}/{side}-{index}.png")
                frames.append({"file_path": f"{split}/{side}-{index}", "transform_matrix": camera.pose.tolist()})
        content = {"camera_angle_x": 2 * np.arctan(0.5 / _FOCAL), "frames": frames}
        (folder / f"transforms_{split}.json").write_text(json.dumps(content))
    return folder
