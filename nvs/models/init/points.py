"""Guessing points on the surface from the photos alone, for captures that come without sparse points.

Each point lies on the ray of a random pixel, at the depth where neighbouring photos agree best with its colour, and
where no photo shows empty space. Many guesses are wrong; training only needs enough of them to be near.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.models.method import TrainingSet
from nvs.models.plane_sweep import project_to_pixels, small_photo
from nvs.project.photos import PhotoCache

_TOO_FEW_POINTS = 200
_DEPTHS = 96
_NEIGHBOURS = 4
_UNSEEN_COST = 0.25  # what a neighbour that cannot see a point counts as, and the most that any mismatch does


def initial_points(data: TrainingSet, guesses: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The sparse points [N, 3] and their colours [N, 3] from 0 to 1, with up to `guesses` more if they are few."""
    points, colours = data.points, data.point_colors / 255
    if len(points) < _TOO_FEW_POINTS:
        guessed, guessed_colours = guess_surface(data.photos, guesses, random)
        points, colours = np.concatenate([points, guessed]), np.concatenate([colours, guessed_colours])
    if len(points) < 4:
        raise NvsError("The training photos show nothing solid. Check that their alpha and masks keep the subject.")
    return points, colours


def guess_surface(photos: PhotoCache, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` positions [N, 3], and their colours [N, 3] from 0 to 1."""
    chosen = photos.sample
    cameras, pictures = zip(*(small_photo(photos, index) for index in chosen), strict=True)
    positions = np.array([camera.position for camera in cameras])
    usual_bounds = _depth_bounds(cameras)
    outlining = [index for index, picture in enumerate(pictures) if (picture[..., 3] == 0).any()]

    def guess(own: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        camera, picture = cameras[own], pictures[own]
        solid = np.argwhere(picture[..., 3] > 0.5)[:, ::-1]
        if not len(solid):
            return np.empty((0, 3)), np.empty((0, 3))
        pixels = random.choice(solid, -(-count // len(cameras)))
        colour = picture[pixels[:, 1], pixels[:, 0], :3]
        near, far = photos.views[chosen[own]].depth_bounds or usual_bounds
        steps = (np.arange(_DEPTHS) + random.random((len(pixels), 1))) / _DEPTHS
        depths = 1 / (1 / near + steps * (1 / far - 1 / near))
        rays = camera.directions(pixels + random.random(pixels.shape))
        candidates = (camera.position + rays[:, None] * depths[..., None]).reshape(-1, 3)

        possible = np.arange(len(candidates))
        for other in outlining:
            possible = possible[
                _look(cameras[other], pictures[other][..., 3:], candidates.take(possible, 0))[:, 0] != 0
            ]
        cost = np.full(len(candidates), np.inf)
        cost[possible] = 0
        for other in np.argsort(np.linalg.norm(positions - camera.position, axis=1))[1 : _NEIGHBOURS + 1]:
            seen = _look(cameras[other], pictures[other], candidates[possible])[:, :3]
            cost[possible] += np.fmin(np.abs(seen - colour[possible // _DEPTHS]).mean(1), _UNSEEN_COST)
        cost = cost.reshape(-1, _DEPTHS) + 0.02 * steps  # of equals, the nearest is the one that is seen
        found = np.isfinite(cost).any(1)
        return candidates.reshape(-1, _DEPTHS, 3)[found, cost[found].argmin(1)], colour[found]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        points, colours = zip(*pool.map(guess, range(len(cameras)), random.spawn(len(cameras))), strict=True)
    return np.concatenate(points)[:count], np.concatenate(colours)[:count]


def _look(camera: Camera, picture: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The picture's value [N, C] at each point, or NaN where it does not show the point."""
    pixels, inside, _ = project_to_pixels(camera, points.T)
    values = picture.reshape(-1, picture.shape[2]).take(pixels, 0)
    values[~inside] = np.nan
    return values


def _depth_bounds(cameras: tuple[Camera, ...]) -> tuple[float, float]:
    """Around the point that the cameras look at; if they do not converge, from the size of the rig to far away."""
    positions = np.array([camera.position for camera in cameras])
    forwards = np.array([camera.forward for camera in cameras])
    across = np.eye(3) - forwards[:, :, None] * forwards[:, None]  # each removes the part along an optical axis
    if np.linalg.eigvalsh(across.mean(0))[0] > 0.02:
        focus = np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, positions))
        depths = np.einsum("ni,ni->n", focus - positions, forwards)
        if np.mean(depths > 0) > 0.8:
            return 0.45 * float(np.median(depths)), 5 * float(np.median(depths))
    rig = float(np.median(np.linalg.norm(positions - np.median(positions, 0), axis=1))) or 1.0
    return 0.5 * rig, 100 * rig
