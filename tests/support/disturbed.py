"""Photos of the demo scene whose poses or exposures are wrong by known amounts, and how much of that a run undoes."""

import json
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from nvs.formats.ply import write_points
from nvs.geometry.poses import fit_similarity, transform_poses
from nvs.project.corrections import PART_SIZES, Corrections
from nvs.synthetic.still_life import SUBJECT, photo_cameras, still_life

HOLDOUT = 8


def write_disturbed_source(folder, count, size, *, degrees=0.0, stops=0.0, vignetting=0.0, alpha=False, points=6000):
    """A posed source with points on the surface. Returns each photo's exact pose, by name.

    Every photo that --holdout 8 trains on is turned by `degrees`, is moved so far that the subject sees it move by
    `degrees`, and has `stops` more or less light. All photos have `vignetting` stops less in their corners.
    """
    (folder / "images").mkdir(parents=True)
    random, scene = np.random.default_rng(0), still_life(backdrop=not alpha)
    training = [index for index in range(count) if index % HOLDOUT]
    exposures = np.zeros(count)
    exposures[training] = stops * random.permutation(np.resize([1, -1], len(training)))
    frames, exact, positions, colours = [], {}, [], []
    for index, camera in enumerate(photo_cameras(count, size)):
        picture, pixels, name = scene.picture(camera), camera.pixel_centres(), f"{index:02}.png"
        picture[..., :3] /= np.maximum(picture[..., 3:], 1e-6)
        squared_radii = np.sum((pixels - np.divide(size, 2)) ** 2, -1, keepdims=True) * 4 / np.dot(size, size)
        picture[..., :3] = _lit(picture[..., :3], 2 ** (exposures[index] - vignetting * squared_radii))
        photo = np.rint(255 * picture[..., : 4 if alpha else 3]).astype(np.uint8)
        Image.fromarray(photo).save(folder / "images" / name, compress_level=1)

        depth = scene.surface(camera).depth
        y, x = random.permutation(np.argwhere(depth > 0))[: points // count].T
        positions.append(camera.position + depth[y, x, None] * camera.directions(pixels[y, x]))
        colours.append(photo[y, x, :3])

        turn, shift = (np.radians(degrees) * axis / np.linalg.norm(axis) for axis in random.normal(size=(2, 3)))
        exact[name], pose = camera.pose, camera.pose.copy()
        if index in training:
            pose[:3, :3] = Rotation.from_rotvec(turn).as_matrix() @ pose[:3, :3]
            pose[:3, 3] += shift * np.linalg.norm(camera.position - SUBJECT)
        frames.append({"file_path": f"images/{name}", "transform_matrix": pose.tolist()})
    write_points(folder / "points.ply", np.concatenate(positions), np.concatenate(colours))
    lens = {"w": camera.width, "h": camera.height, "fl_x": camera.fx}
    (folder / "transforms.json").write_text(json.dumps({**lens, "ply_file_path": "points.ply", "frames": frames}))
    return exact


def random_corrections(views, spread):
    """These have every part of the camera's processing, with that standard deviation."""
    random = np.random.default_rng(0)

    def draw(size):
        return {view.name: random.normal(0, spread, size) for view in views}

    found = Corrections({}, draw(3), np.array([-0.2, 0.1]))
    return replace(found, shoulder=0.3, parts={part: draw(size) for part, size in PART_SIZES.items()})


def pose_errors(views, exact):
    """The mean errors of rotation and of position, the latter as the subject sees it, both in degrees.

    No photo can tell the frame, so the cameras are first aligned with the exact ones, as a whole.
    """
    found, truth = np.array([view.camera.pose for view in views]), np.array([exact[view.name] for view in views])
    found = transform_poses(fit_similarity(found[:, :3, 3], truth[:, :3, 3]), found)
    turns = Rotation.from_matrix(found[:, :3, :3] @ truth[:, :3, :3].transpose(0, 2, 1)).magnitude()
    shifts = np.linalg.norm((found - truth)[:, :3, 3], axis=1) / np.linalg.norm(truth[:, :3, 3] - SUBJECT, axis=1)
    return np.degrees([turns.mean(), shifts.mean()])


def _lit(srgb, factor):
    linear = (np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92) * factor).clip(0, 1)
    return np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
