"""Batches of pixels from all training photos at once, without needing all the photos in memory at once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvs.models.fields.rays import pixel_slopes, pixel_spread
from nvs.project.photos import Photo, Photos

_POOL = {"cpu": 1 << 21, "cuda": 1 << 24}  # pixels drawn in one pass over the photos
# Some pixels are means over squares, which teaches the field what its damped levels should look like from afar.
_SHARES = {2: 0.05, 4: 0.02, 8: 0.01}  # by the square's side


@dataclass(frozen=True)
class Pixels:
    views: Tensor  # int64 [R]
    slopes: Tensor  # [2, R]: see rays.pixel_slopes
    spreads: Tensor  # [R]
    squared_radii: Tensor  # [R] from the principal point, with half the diagonal as 1
    kept: Tensor  # [R]: 0 where the mask ignores any of the pixel, else 1
    colour: Tensor  # [3, R], multiplied by alpha
    alpha: Tensor  # [R]


class PixelPool:
    """Pixels are drawn from one photo after another into a pool, and dealt out with every photo taking its turn."""

    def __init__(self, photos: Photos, seed: int, lap: int = 0, dealt: int = 0) -> None:
        self._photos, self._seed, self._lap, self._dealt = photos, seed, lap, dealt
        self._pool = self._draw()

    def state(self) -> list[int]:
        """The arguments, after the photos, that make a pool go on as this one would."""
        return [self._seed, self._lap, self._dealt]

    def deal(self, count: int) -> Pixels:
        count = min(count, len(self._pool))
        if self._dealt + count > len(self._pool):
            self._lap, self._dealt = self._lap + 1, 0
            self._pool = self._draw()
        rows = self._pool[self._dealt : self._dealt + count].T.contiguous()
        self._dealt += count
        return Pixels(rows[0].long(), rows[1:3], rows[3], rows[4], rows[5], rows[6:9], rows[9])

    def _draw(self) -> Tensor:
        """float32 [pixels, 10], with the columns in the order of `Pixels`."""
        photos, device = self._photos, self._photos.device
        random = np.random.default_rng([self._seed, 2, self._lap])
        generator = torch.Generator(device).manual_seed(int(random.integers(2**62)))
        total = sum(view.camera.width * view.camera.height for view in photos.views)
        each = -(-min(total, _POOL[device.type]) // len(photos))
        counts = {side: int(share * each) for side, share in _SHARES.items()}
        counts[1] = each - sum(counts.values())
        order = torch.randperm(each, generator=generator, device=device)
        pool = torch.empty(each, len(photos), 10, device=device)
        for turn, index in enumerate(random.permutation(len(photos)).tolist()):
            photo = photos.get(index)
            squares = torch.cat([_squares(photo, side, count, generator) for side, count in counts.items()], 1)
            pool[:, turn, 0] = index
            pool[:, turn, 1:] = squares.T.contiguous().index_select(0, order.roll(turn))
        return pool.view(-1, 10)


def _squares(photo: Photo, side: int, count: int, generator: torch.Generator) -> Tensor:
    """[9, count]: the rows of `Pixels` after the views, for squares at random places."""
    camera, device = photo.camera, photo.pixels.device
    side = min(side, camera.width, camera.height)
    sizes = camera.width, camera.height
    left, top = (torch.randint(size - side + 1, (count,), generator=generator, device=device) for size in sizes)
    within = torch.arange(side, device=device)
    places = (within[:, None] * camera.width + within).view(-1, 1) + (top * camera.width + left)  # [side**2, count]
    values = photo.pixels.flatten(1).gather(1, places.view(1, -1).expand(len(photo.pixels), -1)) / 255
    values = values.view(len(values), *places.shape)
    alpha = values[3:] if len(values) == 4 else torch.ones_like(values[:1])
    kept = torch.ones_like(alpha[0, 0]) if photo.mask is None else photo.mask.flatten()[places].all(0).float()
    x, y = left + side / 2, top + side / 2
    squared_radii = ((x - camera.cx) ** 2 + (y - camera.cy) ** 2) * (4 / (camera.width**2 + camera.height**2))
    facts = torch.stack([torch.full_like(x, side * pixel_spread(camera)), squared_radii, kept])
    return torch.cat([pixel_slopes(camera, x, y), facts, (values[:3] * alpha).mean(1), alpha.mean(1)])
