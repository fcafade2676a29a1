"""The views' pictures as training wants them: on the device, at the size in use, in a cache of bounded size."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.project.views import View

_HOST_LIMIT = 1536 * 2**20  # bytes
_GPU_SHARE = 0.3  # of its memory
_SAMPLE = 24  # views


@dataclass(frozen=True)
class Photo:
    camera: Camera  # at this size
    pose: Tensor  # float32 [4, 4]: the camera's, kept on the device so that a step copies nothing there
    pixels: Tensor  # uint8 [3 or 4, H, W], with straight alpha
    mask: Tensor | None  # bool [H, W]; false = ignore

    @property
    def bytes(self) -> int:
        return self.pixels.nbytes + (0 if self.mask is None else self.mask.nbytes)


class Photos:
    """Keeps as many views as fit, at full size and at the one smaller size last asked for; the rest are read each time.

    Training visits all views in turn, so dropping the least recently used one would make every visit a miss.
    """

    def __init__(self, views: Sequence[View], device: torch.device, limit: int | None = None) -> None:
        self.views = views
        self.device = device
        if limit is None:
            on_gpu = device.type == "cuda"
            limit = int(torch.cuda.mem_get_info(device)[1] * _GPU_SHARE) if on_gpu else _HOST_LIMIT
        self._room = limit
        self._full: dict[int, Photo] = {}
        self._small: dict[int, Photo] = {}
        self._coming: dict[int, Future[Photo]] = {}

    def __len__(self) -> int:
        return len(self.views)

    @property
    def sample(self) -> list[int]:
        """Evenly spaced views, for a first look at the capture."""
        return np.unique(np.linspace(0, len(self) - 1, _SAMPLE).round().astype(int)).tolist()

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """Meanwhile the other cores decode what fits in two thirds of the cache, starting with the sample.

        The rest is room for smaller sizes.
        """
        order = list(dict.fromkeys([*self.sample, *range(len(self))]))
        sizes = np.cumsum([self._most_bytes(index) for index in order])
        pool = ThreadPoolExecutor(max(1, torch.get_num_threads() - 1))
        try:
            for index in order[: np.searchsorted(sizes, self._room * 2 / 3)]:
                self._coming[index] = pool.submit(self._read, index)
                self._room -= self._most_bytes(index)
            yield
        finally:
            pool.shutdown(cancel_futures=True)

    def get(self, index: int, scale: float = 1.0) -> Photo:
        camera = self.views[index].camera.scaled(scale)
        for shelf in (self._full, self._small):
            if index in shelf and shelf[index].pixels.shape[1:] == (camera.height, camera.width):
                return shelf[index]
        if index in self._small:
            self._room += self._small.pop(index).bytes
        full = self._full[index] if index in self._full else self._collect(index)
        if full.pixels.shape[1:] == (camera.height, camera.width):
            return self._keep(self._full, index, full)
        return self._keep(self._small, index, _shrink(full, camera))

    def _most_bytes(self, index: int) -> int:
        view = self.views[index]
        return (4 if view.mask_path is None else 5) * view.camera.width * view.camera.height

    def _collect(self, index: int) -> Photo:
        if (coming := self._coming.pop(index, None)) is None:
            return self._read(index)
        self._room += self._most_bytes(index)
        return self._keep(self._full, index, self._read(index) if coming.cancel() else coming.result())

    def _keep(self, shelf: dict[int, Photo], index: int, photo: Photo) -> Photo:
        if index not in shelf and photo.bytes <= self._room:
            self._room -= photo.bytes
            shelf[index] = photo
        return photo

    def _read(self, index: int) -> Photo:
        view = self.views[index]
        pixels, mask = np.ascontiguousarray(view.read_picture().transpose(2, 0, 1)), view.read_mask()
        return Photo(
            view.camera,
            torch.from_numpy(view.camera.pose).to(self.device, torch.float32),
            torch.from_numpy(pixels).to(self.device),
            None if mask is None else torch.from_numpy(mask).to(self.device),
        )


def _shrink(photo: Photo, camera: Camera) -> Photo:
    """Each new pixel is the mean over its area. Colour is weighted by alpha, and any ignored part spoils a pixel."""

    def mean(plane: np.ndarray) -> np.ndarray:
        return cv2.resize(plane, (camera.width, camera.height), interpolation=cv2.INTER_AREA)

    planes = list(photo.pixels.cpu().numpy())
    if len(planes) == 4:
        alpha = mean(planes[3])
        weighted = (mean(cv2.multiply(plane, planes[3], scale=1 / 255)) for plane in planes[:3])
        planes = [*(cv2.divide(plane, alpha, scale=255) for plane in weighted), alpha]
    else:
        planes = [mean(plane) for plane in planes]
    device = photo.pixels.device
    mask = None
    if photo.mask is not None:
        mask = torch.from_numpy(mean(photo.mask.cpu().numpy().astype(np.float32)) > 0.9999).to(device)
    return Photo(camera, photo.pose, torch.from_numpy(np.stack(planes)).to(device), mask)
