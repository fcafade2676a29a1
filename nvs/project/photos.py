"""The photo cache gives training each view's photo on the device, at the size in use, within a memory limit."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.geometry.view_selection import evenly_spaced
from nvs.project.area_resize import shrink_mask, shrink_pixels
from nvs.project.views import View
from nvs.resources import free_memory, usable_cores

_MAX_HOST_BYTES = 1536 * 2**20
_MEMORY_SHARE = 0.25  # of what is free on the device
_LARGE = 2**30  # a capture of more bytes has its JPEGs decoded straight to the size in use
_OVERFLOW = 1.5  # times the limit: nothing is cached of a capture that is larger still
_SAMPLE_VIEWS = 24
PREFETCH_DEPTH = 8  # a photo is prefetched this many steps before its use

_Key = tuple[int, int, int]  # a view's index, and a width and height


@dataclass(frozen=True)
class Photo:
    camera: Camera  # at this size
    pose: Tensor  # float32 [4, 4]: the camera's, kept on the device so that a step copies nothing there
    pixels: Tensor  # uint8 [3 or 4, H, W], with straight alpha
    mask: Tensor | None  # bool [H, W]; false = ignore

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + (0 if self.mask is None else self.mask.nbytes)


class PhotoCache:
    """The cache keeps the photos that fit, at full size and at the last smaller size asked for, and rereads others.

    Training visits all views in turn, so evicting the least recently used one would make every visit a miss. What
    `get` returns never depends on the limit, or on what was asked before, save for rounding on a GPU.
    """

    def __init__(self, views: Sequence[View], device: torch.device, limit: int | None = None) -> None:
        self.views = views
        self.device = device
        if limit is None:
            limit = int(_MEMORY_SHARE * free_memory(device))
            limit = limit if device.type == "cuda" else min(limit, _MAX_HOST_BYTES)
        self.limit = self._free = limit  # bytes
        total = sum(_max_bytes(self._key(index, 1)) for index in range(len(views)))
        self._large = total > _LARGE
        # If all photos fit, each file is decoded only once. A third of the limit is left for the smaller sizes.
        self._holds_all = not self._large and total <= limit * 2 / 3
        self._cached: dict[_Key, Photo] = {}
        self._scale = 1.0  # last asked for
        self._pending: dict[_Key, Future[Photo]] = {}
        # torchrun gives torch one thread, which could not keep a GPU supplied.
        cores = usable_cores() if device.type == "cuda" else torch.get_num_threads()
        self._readers = ThreadPoolExecutor(max(1, cores - 1))  # they start when first needed

    def __len__(self) -> int:
        return len(self.views)

    @property
    def sample(self) -> list[int]:
        """The indices of a few evenly spaced views, which stand for the capture."""
        return evenly_spaced(len(self), _SAMPLE_VIEWS)

    @contextmanager
    def prefetching(self) -> Iterator[None]:
        """During the block the other cores decode all photos, if they fit. After it, nothing is prefetched."""
        for index in [*self.sample, *range(len(self))] if self._holds_all else ():
            self.prefetch(index)
        try:
            yield
        finally:
            self._readers.shutdown(cancel_futures=True)

    def prefetch(self, index: int, scale: float = 1.0) -> None:
        """Have another core decode a photo that will be asked for soon."""
        key = self._key(index, 1 if self._holds_all else scale)
        if key in self._cached or key in self._pending:
            return
        max_pending = len(self) if self._holds_all else min(12 * PREFETCH_DEPTH, self.limit // _max_bytes(key))
        while len(self._pending) > max_pending:  # the oldest was never asked for
            self._pending.pop(next(iter(self._pending))).cancel()
        with suppress(RuntimeError):  # there is no room for another thread, so `get` will decode it
            self._pending[key] = self._readers.submit(self._read, key)

    def iterate(self, indices: Sequence[int], scale: float = 1.0) -> Iterator[Photo]:
        """Yield those photos, decoding each while the ones before it are used."""
        for position, index in enumerate(indices):
            for upcoming in indices[position + 1 : position + 1 + PREFETCH_DEPTH]:
                self.prefetch(upcoming, scale)
            yield self.get(index, scale)

    def get(self, index: int, scale: float = 1.0) -> Photo:
        if scale != self._scale:
            self._scale = scale
            for key in [key for key in self._cached if key != self._key(key[0], 1)]:
                self._free += self._cached.pop(key).nbytes
        return self._fetch(self._key(index, scale))

    def release(self) -> None:
        """Drop all photos because memory is short, and keep half as much from now on."""
        for future in self._pending.values():
            future.cancel()
        self._cached, self._pending, self._holds_all = {}, {}, False
        self.limit = self._free = self.limit // 2

    def _key(self, index: int, scale: float) -> _Key:
        camera = self.views[index].camera.scaled(scale)
        return index, camera.width, camera.height

    def _fetch(self, key: _Key) -> Photo:
        if key in self._cached:
            return self._cached[key]
        if self._holds_all and key != (full := self._key(key[0], 1)):
            photo = _shrink(self._fetch(full), *key[1:])
        else:
            future = self._pending.pop(key, None)
            photo = self._read(key) if future is None or future.cancel() else future.result()
        # Where most visits would miss anyway, the memory is better left to the model.
        if photo.nbytes <= min(self._free, _OVERFLOW * self.limit / len(self)):
            self._free -= photo.nbytes
            self._cached[key] = photo
        return photo

    def _read(self, key: _Key) -> Photo:
        index, width, height = key
        view, is_full = self.views[index], key == self._key(index, 1)
        pixels = view.read_reduced(width, height) if self._large and not is_full else None
        channels, mask = np.stack(cv2.split(view.read_picture() if pixels is None else pixels)), view.read_mask()
        pose = torch.from_numpy(view.camera.pose).to(self.device, torch.float32)
        return _resized(view.camera, pose, channels, mask, width, height)


def _max_bytes(key: _Key) -> int:
    return 4 * key[1] * key[2]


def _shrink(photo: Photo, width: int, height: int) -> Photo:
    if photo.pixels.device.type != "cpu":
        kept = None if photo.mask is None else shrink_mask(photo.mask, width, height)
        return Photo(photo.camera.resized(width, height), photo.pose, shrink_pixels(photo.pixels, width, height), kept)
    mask = None if photo.mask is None else photo.mask.numpy()
    return _resized(photo.camera, photo.pose, photo.pixels.numpy(), mask, width, height)


def _resized(
    camera: Camera, pose: Tensor, channels: np.ndarray, mask: np.ndarray | None, width: int, height: int
) -> Photo:
    """Resize with a box filter, weighting color by alpha. A pixel that is partly masked becomes masked."""

    def mean(channel: np.ndarray) -> np.ndarray:
        return cv2.resize(channel, (width, height), interpolation=cv2.INTER_AREA)

    if channels.shape[1:] != (height, width):
        if len(channels) == 4:
            alpha = mean(channels[3])
            weighted = (mean(cv2.multiply(channel, channels[3], scale=1 / 255)) for channel in channels[:3])
            channels = np.stack([*(cv2.divide(channel, alpha, scale=255) for channel in weighted), alpha])
        else:
            channels = np.stack([mean(channel) for channel in channels])
    if mask is not None and mask.shape != (height, width):
        mask = mean(mask.astype(np.float32)) > 0.9999
    kept = None if mask is None else torch.from_numpy(mask).to(pose.device)
    return Photo(camera.resized(width, height), pose, torch.from_numpy(channels).to(pose.device), kept)
