"""The pixel pool draws batches of pixels from all training photos, without holding all the photos in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.camera import Camera
from nvs.kernels.field_layout import PIXEL
from nvs.models.method import TrainingSet
from nvs.models.rays import image_plane_coords, pixel_angle
from nvs.project.photos import Photo

_POOL_SIZE = {"cpu": 1 << 21, "cuda": 1 << 24}  # pixels drawn in one epoch, which is one pass over the photos
_MAX_POOLS = 8  # a larger batch shares that many pools' memory
_MAX_PHOTOS = 200  # in one epoch; each epoch takes others, so its cost does not grow with the capture
_SPARSE_DEPTH_SHARE = 0.08  # of the first epoch's pixels, which are chosen because they show a sparse point
_CELLS = 48  # of the sampling weights, along a photo's long side
_EMPTY_WEIGHT = 0.1
_MAX_POINTS = 50_000
_OCCLUSION_RATIO = 1.1  # a point this many times as far away as one beside it may be behind that one's surface


@dataclass(frozen=True)
class PixelBatch:
    views: Tensor  # int64 [R]
    coords: Tensor  # [2, R] on the image plane
    pixel_angles: Tensor  # [R]
    squared_radii: Tensor  # [R] from the principal point, with half the diagonal as 1
    mask: Tensor  # [R]: 0 where the photo's mask ignores any of the pixel, else 1
    color: Tensor  # [3, R], premultiplied by alpha
    alpha: Tensor  # [R]
    sparse_depth: Tensor  # [R]: the distance along the ray to the sparse point that the pixel shows, or 0

    def select(self, part: slice | Tensor) -> "PixelBatch":
        return PixelBatch(*(getattr(self, each.name)[..., part] for each in fields(self)))


class PixelPool:
    """Each epoch draws pixels from one photo after another into a pool, where the photos are interleaved.

    Each slot of a batch, that is each of its steps, has its own pool, so a rank reads only the photos that it needs.
    """

    def __init__(
        self, data: TrainingSet, shares: Sequence[float], seed: int, epoch: int = 0, used: int = 0, shrink: int = 1
    ) -> None:
        """Those `shares` of the pixels are means over squares with sides of 2, 4 and so on."""
        self._shares = {2 << power: share for power, share in enumerate(shares)}
        self._data, self._seed, self._epoch, self._used = data, seed, epoch, used
        self._shrink = shrink  # pools are this many times smaller than usual
        self._num_photos = min(len(data.photos), _MAX_PHOTOS)
        total = sum(view.camera.width * view.camera.height for view in data.photos.views)
        self._full_size = min(total, _POOL_SIZE[data.device.type])
        self.batch_size = 0  # the pixels of each step in the current batch
        self._pools = {0: self._draw(0)}

    def state(self) -> Tensor:
        """Return the arguments, from the seed on, that make a pool go on as this one would."""
        return torch.tensor([self._seed, self._epoch, self._used, self._shrink], device="cpu")

    @property
    def sparse_depth_left(self) -> float:
        """This falls from 1 to 0 over the first epoch, which alone has sparse depth."""
        return 1 - self._used / self._size if self._epoch == 0 and len(self._data.points) else 0.0

    @property
    def _size(self) -> int:
        return -(-self._full_size // (self._shrink * self._num_photos)) * self._num_photos

    def next_batch(self, count: int, slots: int = 1, local_slots: Sequence[int] = (0,)) -> None:
        """Move on to the next `count` pixels in each of a batch's `slots`, of which this rank has the local ones."""
        if (shrink := -(-slots // _MAX_POOLS)) > self._shrink:
            self._shrink, self._pools = shrink, {}
        self.batch_size = min(count, self._size)
        if self._used + self.batch_size > self._size:
            self._epoch, self._used, self._pools = self._epoch + 1, 0, {}
        self._used += self.batch_size
        self._pools = {slot: pool for slot, pool in self._pools.items() if slot in local_slots}

    def rows(self, slot: int) -> Tensor:
        """Return the step's pixels as kernels take them: [R, PIXEL], with the columns in the order of `PixelBatch`."""
        if slot not in self._pools:
            self._pools[slot] = self._draw(slot)
        return self._pools[slot][self._used - self.batch_size : self._used]

    def pixels(self, slot: int) -> PixelBatch:
        rows = self.rows(slot).T.contiguous()
        return PixelBatch(rows[0].long(), rows[1:3], rows[3], rows[4], rows[5], rows[6:9], rows[9], rows[10])

    def _draw(self, slot: int) -> Tensor:
        photos, device, per_photo = self._data.photos, self._data.device, self._size // self._num_photos
        random = np.random.default_rng([self._seed, 2, self._epoch, slot])
        generator = torch.Generator(device).manual_seed(int(random.integers(2**62)))
        counts = {side: int(share * per_photo) for side, share in self._shares.items()}
        points = random.permutation(self._data.points)[: 0 if self._epoch else _MAX_POINTS]
        order = torch.randperm(per_photo, generator=generator, device=device)
        pool = torch.empty(per_photo, self._num_photos, PIXEL, device=device)
        chosen = random.permutation(len(photos))[: self._num_photos].tolist()
        for column, (index, photo) in enumerate(zip(chosen, photos.iterate(chosen), strict=True)):
            with_depth = _sparse_depth_pixels(photo, points, int(_SPARSE_DEPTH_SHARE * per_photo), random)
            counts[1] = per_photo - with_depth.shape[1] - sum(counts[side] for side in self._shares)
            weights = _sampling_weights(photo)
            others = [_random_squares(photo, weights, side, count, generator) for side, count in counts.items()]
            pool[:, column, 0] = index
            pool[:, column, 1:] = torch.cat([with_depth, *others], 1).T.contiguous().index_select(0, order.roll(column))
        return pool.view(-1, PIXEL)


def _sampling_weights(photo: Photo) -> Tensor:
    """Return [rows, columns] on a coarse grid: almost none where the mask ignores, and little in empty space."""
    stride = max(1, max(photo.pixels.shape) // (4 * _CELLS))
    sparse = photo.pixels[-1:, ::stride, ::stride].float()
    cells = [max(1, round(side * _CELLS / max(sparse.shape))) for side in sparse.shape[1:]]
    weights = sparse.new_ones(1, *cells)
    if len(photo.pixels) == 4:
        near_solid = functional.max_pool2d(functional.adaptive_max_pool2d(sparse, cells), 3, 1, 1) > 0
        weights = torch.where(near_solid, weights, _EMPTY_WEIGHT)
    if photo.mask is not None:
        weights = weights * functional.adaptive_max_pool2d(photo.mask[None, ::stride, ::stride].float(), cells) + 1e-6
    return weights[0]


def _random_squares(photo: Photo, weights: Tensor, side: int, count: int, generator: torch.Generator) -> Tensor:
    (rows, columns), camera, cdf = weights.shape, photo.camera, weights.flatten().cumsum(0)
    side = min(side, camera.width, camera.height)
    choice, across, down = torch.rand(3, count, generator=generator, device=cdf.device)
    cells = torch.searchsorted(cdf, choice * cdf[-1])
    left = ((cells % columns + across) * ((camera.width - side + 1) / columns)).long().clamp(max=camera.width - side)
    top = ((cells // columns + down) * ((camera.height - side + 1) / rows)).long().clamp(max=camera.height - side)
    return _read_squares(photo, side, left, top, torch.zeros_like(choice))


def _sparse_depth_pixels(photo: Photo, points: np.ndarray, count: int, random: np.random.Generator) -> Tensor:
    """Return `count` pixels that each show one of the `points` [N, 3], or none if no point is visible."""
    pixels, distances = _unoccluded(photo.camera, points)
    chosen = random.integers(len(pixels), size=count) if len(pixels) else np.empty(0, int)
    left, top = torch.from_numpy(pixels[chosen].T).to(photo.pixels.device, torch.int64)
    return _read_squares(photo, 1, left, top, torch.from_numpy(distances[chosen]).to(left.device, torch.float32))


def _unoccluded(camera: Camera, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [M, 2] and distances [M] of the points in view that have no much nearer one beside them."""
    points = points[camera.sees(points)]
    pixels, distances = camera.project(points)[0], np.linalg.norm(points - camera.position, axis=1)
    tiles = 1 + int((len(points) / 16) ** 0.5)  # along each side
    tile = (pixels / (camera.width, camera.height) * tiles).astype(int) @ (1, tiles)
    nearest = np.full(tiles**2, np.inf)
    np.minimum.at(nearest, tile, distances)
    visible = distances < _OCCLUSION_RATIO * nearest[tile]
    return pixels[visible], distances[visible]


def _read_squares(photo: Photo, side: int, left: Tensor, top: Tensor, sparse_depth: Tensor) -> Tensor:
    """Return [10, count]: the rows of `PixelBatch` after the views, for the means over squares of that `side`."""
    camera, device = photo.camera, photo.pixels.device
    within = torch.arange(side, device=device)
    indices = (within[:, None] * camera.width + within).view(-1, 1) + (top * camera.width + left)  # [side**2, count]
    values = photo.pixels.flatten(1).gather(1, indices.view(1, -1).expand(len(photo.pixels), -1)) / 255
    values = values.view(len(values), *indices.shape)
    alpha = values[3:] if len(values) == 4 else torch.ones_like(values[:1])
    mask = torch.ones_like(alpha[0, 0]) if photo.mask is None else photo.mask.flatten()[indices].all(0).float()
    x, y = left + side / 2, top + side / 2
    squared_radii = ((x - camera.cx) ** 2 + (y - camera.cy) ** 2) * (4 / (camera.width**2 + camera.height**2))
    scalars = torch.stack([torch.full_like(x, side * pixel_angle(camera)), squared_radii, mask])
    color = (values[:3] * alpha).mean(1)
    return torch.cat([image_plane_coords(camera, x, y), scalars, color, alpha.mean(1), sparse_depth[None]])
