"""Batches of pixels from all training photos at once, without needing all the photos in memory at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
import torch.nn.functional as functional
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.models.method import TrainingSet
from nvs.models.rays import image_plane_coords, pixel_angle
from nvs.project.photos import Photo

_POOL_SIZE = {"cpu": 1 << 21, "cuda": 1 << 24}  # pixels drawn in one pass over the photos
_MOST_POOLS = 8  # a larger batch shares that many pools' memory
_MOST_PHOTOS = 200  # in one pass; each pass takes others, so its cost does not grow with the capture
_GUIDED_SHARE = 0.08  # of the first pass's pixels, which are chosen for showing a sparse point
_CELLS = 48  # along a photo's long side
_EMPTY_CHANCE = 0.1
_MOST_POINTS = 50_000
_HIDDEN = 1.1  # a point this many times as far away as one beside it may be behind that one's surface


@dataclass(frozen=True)
class PixelBatch:
    views: Tensor  # int64 [R]
    slopes: Tensor  # [2, R]: see rays.pixel_slopes
    pixel_angles: Tensor  # [R]
    squared_radii: Tensor  # [R] from the principal point, with half the diagonal as 1
    kept: Tensor  # [R]: 0 where the mask ignores any of the pixel, else 1
    colour: Tensor  # [3, R], multiplied by alpha
    alpha: Tensor  # [R]
    guides: Tensor  # [R]: the distance to the sparse point that the pixel shows; 0 if it shows none

    def only(self, chosen: Tensor) -> "PixelBatch":
        """By their indices."""
        return PixelBatch(*(getattr(self, each.name).index_select(-1, chosen) for each in fields(self)))


class PixelPool:
    """Pixels are drawn from one photo after another into a pool, and dealt out with every photo taking its turn.

    Each place in a batch has a pool of its own, so that a rank reads only the photos that its steps need.
    """

    def __init__(
        self, data: TrainingSet, squares: Sequence[float], seed: int, lap: int = 0, dealt: int = 0, thrift: int = 1
    ) -> None:
        """`squares` are the shares of the pixels that are means over squares with sides of 2, 4 and so on."""
        self._shares = {2 << power: share for power, share in enumerate(squares)}
        self._data, self._seed, self._lap, self._dealt = data, seed, lap, dealt
        self._thrift = thrift  # pools are this many times as small as usual
        self._photos = min(len(data.photos), _MOST_PHOTOS)
        self._most = min(
            sum(view.camera.width * view.camera.height for view in data.photos.views), _POOL_SIZE[data.device.type]
        )
        self.hand = 0  # how many were dealt last
        self._pools = {0: self._draw(0)}

    def state(self) -> list[int]:
        """The arguments, from the seed on, that make a pool go on as this one would."""
        return [self._seed, self._lap, self._dealt, self._thrift]

    @property
    def guides_left(self) -> float:
        """From 1 to 0 over the first pass, which alone has guides."""
        return 1 - self._dealt / self._size if self._lap == 0 and len(self._data.points) else 0.0

    @property
    def _size(self) -> int:
        return -(-self._most // (self._thrift * self._photos)) * self._photos

    def deal(self, count: int, places: int = 1, own: Sequence[int] = (0,)) -> None:
        """Move on to the next `count` pixels in each of a batch's `places`, of which this rank takes its `own`."""
        if (thrift := -(-places // _MOST_POOLS)) > self._thrift:
            self._thrift, self._pools = thrift, {}
        self.hand = min(count, self._size)
        if self._dealt + self.hand > self._size:
            self._lap, self._dealt, self._pools = self._lap + 1, 0, {}
        self._dealt += self.hand
        self._pools = {place: pool for place, pool in self._pools.items() if place in own}

    def pixels(self, place: int) -> PixelBatch:
        """Those last dealt, for that place in the batch."""
        if place not in self._pools:
            self._pools[place] = self._draw(place)
        rows = self._pools[place][self._dealt - self.hand : self._dealt].T.contiguous()
        return PixelBatch(rows[0].long(), rows[1:3], rows[3], rows[4], rows[5], rows[6:9], rows[9], rows[10])

    def _draw(self, place: int) -> Tensor:
        """float32 [pixels, 11], with the columns in the order of `Pixels`."""
        photos, device, each = self._data.photos, self._data.device, self._size // self._photos
        random = np.random.default_rng([self._seed, 2, self._lap, place])
        generator = torch.Generator(device).manual_seed(int(random.integers(2**62)))
        counts = {side: int(share * each) for side, share in self._shares.items()}
        points = random.permutation(self._data.points)[: 0 if self._lap else _MOST_POINTS]
        order = torch.randperm(each, generator=generator, device=device)
        pool = torch.empty(each, self._photos, 11, device=device)
        chosen = random.permutation(len(photos))[: self._photos].tolist()
        for turn, (index, photo) in enumerate(zip(chosen, photos.iterate(chosen), strict=True)):
            guided = _guided(photo, points, int(_GUIDED_SHARE * each), random)
            counts[1] = each - guided.shape[1] - sum(counts[side] for side in self._shares)
            chances = _chances(photo)
            squares = torch.cat(
                [guided, *(_anywhere(photo, chances, *wanted, generator) for wanted in counts.items())], 1
            )
            pool[:, turn, 0] = index
            pool[:, turn, 1:] = squares.T.contiguous().index_select(0, order.roll(turn))
        return pool.view(-1, 11)


def _chances(photo: Photo) -> Tensor:
    """[rows, columns] on a coarse grid: rays are not spent on what is ignored, and seldom far from anything solid."""
    stride = max(1, max(photo.pixels.shape) // (4 * _CELLS))
    sparse = photo.pixels[-1:, ::stride, ::stride].float()
    cells = [max(1, round(side * _CELLS / max(sparse.shape))) for side in sparse.shape[1:]]
    chances = sparse.new_ones(1, *cells)
    if len(photo.pixels) == 4:
        near_solid = functional.max_pool2d(functional.adaptive_max_pool2d(sparse, cells), 3, 1, 1) > 0
        chances = torch.where(near_solid, chances, _EMPTY_CHANCE)
    if photo.mask is not None:
        chances = chances * functional.adaptive_max_pool2d(photo.mask[None, ::stride, ::stride].float(), cells) + 1e-6
    return chances[0]


def _anywhere(photo: Photo, chances: Tensor, side: int, count: int, generator: torch.Generator) -> Tensor:
    (rows, columns), camera, totals = chances.shape, photo.camera, chances.flatten().cumsum(0)
    side = min(side, camera.width, camera.height)
    choice, across, down = torch.rand(3, count, generator=generator, device=totals.device)
    cells = torch.searchsorted(totals, choice * totals[-1])
    left = ((cells % columns + across) * ((camera.width - side + 1) / columns)).long().clamp(max=camera.width - side)
    top = ((cells // columns + down) * ((camera.height - side + 1) / rows)).long().clamp(max=camera.height - side)
    return _squares(photo, side, left, top, torch.zeros_like(choice))


def _guided(photo: Photo, points: np.ndarray, count: int, random: np.random.Generator) -> Tensor:
    """`count` pixels that show one of `points` [N, 3], or none."""
    places, distances = _unhidden(photo.camera, points)
    chosen = random.integers(len(places), size=count) if len(places) else np.empty(0, int)
    left, top = torch.from_numpy(places[chosen].T).to(photo.pixels.device, torch.int64)
    return _squares(photo, 1, left, top, torch.from_numpy(distances[chosen]).to(left.device, torch.float32))


def _unhidden(camera: Camera, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels [M, 2] and distances [M] of the points in view that have no much nearer one beside them."""
    points = points[camera.sees(points)]
    places, distances = camera.project(points)[0], np.linalg.norm(points - camera.position, axis=1)
    tiles = 1 + int((len(points) / 16) ** 0.5)  # along each side
    tile = (places / (camera.width, camera.height) * tiles).astype(int) @ (1, tiles)
    nearest = np.full(tiles**2, np.inf)
    np.minimum.at(nearest, tile, distances)
    shown = distances < _HIDDEN * nearest[tile]
    return places[shown], distances[shown]


def _squares(photo: Photo, side: int, left: Tensor, top: Tensor, guides: Tensor) -> Tensor:
    """[10, count]: the rows of `Pixels` after the views."""
    camera, device = photo.camera, photo.pixels.device
    within = torch.arange(side, device=device)
    places = (within[:, None] * camera.width + within).view(-1, 1) + (top * camera.width + left)  # [side**2, count]
    values = photo.pixels.flatten(1).gather(1, places.view(1, -1).expand(len(photo.pixels), -1)) / 255
    values = values.view(len(values), *places.shape)
    alpha = values[3:] if len(values) == 4 else torch.ones_like(values[:1])
    kept = torch.ones_like(alpha[0, 0]) if photo.mask is None else photo.mask.flatten()[places].all(0).float()
    x, y = left + side / 2, top + side / 2
    squared_radii = ((x - camera.cx) ** 2 + (y - camera.cy) ** 2) * (4 / (camera.width**2 + camera.height**2))
    facts = torch.stack([torch.full_like(x, side * pixel_angle(camera)), squared_radii, kept])
    return torch.cat(
        [image_plane_coords(camera, x, y), facts, (values[:3] * alpha).mean(1), alpha.mean(1), guides[None]]
    )
