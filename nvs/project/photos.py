"""The views' pictures as training wants them: on the device, at the size in use, in a cache of bounded size."""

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
from nvs.project.views import View
from nvs.resources import free_memory, usable_cores

_HOST_LIMIT = 1536 * 2**20  # bytes
_MEMORY_SHARE = 0.25  # of what is free on the device
_LARGE = 2**30  # bytes of a whole capture
_OVERFLOW = 1.5  # times the limit: of a capture that is larger still, nothing is kept
_SAMPLE = 24  # views
PREFETCH_DEPTH = 8  # how many turns before its use a photo is worth announcing

_Key = tuple[int, int, int]  # a view's index, and a width and height


@dataclass(frozen=True)
class Photo:
    camera: Camera  # at this size
    pose: Tensor  # float32 [4, 4]: the camera's, kept on the device so that a step copies nothing there
    pixels: Tensor  # uint8 [3 or 4, H, W], with straight alpha
    mask: Tensor | None  # bool [H, W]; false = ignore

    @property
    def bytes(self) -> int:
        return self.pixels.nbytes + (0 if self.mask is None else self.mask.nbytes)


class PhotoCache:
    """Keeps the views that fit, at full size and at the one smaller size last asked for; the rest are read each time.

    Training visits all views in turn, so dropping the least recently used one would make every visit a miss. What
    `get` returns never depends on the limit, or on what was asked before.
    """

    def __init__(self, views: Sequence[View], device: torch.device, limit: int | None = None) -> None:
        self.views = views
        self.device = device
        if limit is None:
            limit = int(_MEMORY_SHARE * free_memory(device))
            limit = limit if device.type == "cuda" else min(limit, _HOST_LIMIT)
        self.limit = self._room = limit  # bytes
        total = sum(_most_bytes(self._key(index, 1)) for index in range(len(views)))
        self._large = total > _LARGE
        # Then each file is decoded only once. The last third is room for the smaller sizes.
        self._held_whole = not self._large and total <= limit * 2 / 3
        self._kept: dict[_Key, Photo] = {}
        self._scale = 1.0  # last asked for
        self._coming: dict[_Key, Future[Photo]] = {}
        # torchrun gives torch one thread, which could not keep a GPU supplied.
        cores = usable_cores() if device.type == "cuda" else torch.get_num_threads()
        self._readers = ThreadPoolExecutor(max(1, cores - 1))  # they start when first needed

    def __len__(self) -> int:
        return len(self.views)

    @property
    def sample(self) -> list[int]:
        """Evenly spaced views, for a first look at the capture."""
        return evenly_spaced(len(self), _SAMPLE)

    @contextmanager
    def prefetching(self) -> Iterator[None]:
        """Meanwhile the other cores decode all photos, if they fit. Afterwards, nothing more is read ahead."""
        for index in [*self.sample, *range(len(self))] if self._held_whole else ():
            self.prefetch(index)
        try:
            yield
        finally:
            self._readers.shutdown(cancel_futures=True)

    def prefetch(self, index: int, scale: float = 1.0) -> None:
        """Have another core decode a photo that will be asked for soon."""
        key = self._key(index, 1 if self._held_whole else scale)
        if key in self._kept or key in self._coming:
            return
        most = len(self) if self._held_whole else min(12 * PREFETCH_DEPTH, self.limit // _most_bytes(key))
        while len(self._coming) > most:  # the oldest was never asked for
            self._coming.pop(next(iter(self._coming))).cancel()
        with suppress(RuntimeError):  # there is no room for another thread, so `get` will decode it
            self._coming[key] = self._readers.submit(self._read, key)

    def iterate(self, indices: Sequence[int], scale: float = 1.0) -> Iterator[Photo]:
        """Each is decoded while those before it are used."""
        for turn, index in enumerate(indices):
            for coming in indices[turn + 1 : turn + 1 + PREFETCH_DEPTH]:
                self.prefetch(coming, scale)
            yield self.get(index, scale)

    def get(self, index: int, scale: float = 1.0) -> Photo:
        if scale != self._scale:
            self._scale = scale
            for key in [key for key in self._kept if key != self._key(key[0], 1)]:
                self._room += self._kept.pop(key).bytes
        return self._fetch(self._key(index, scale))

    def release(self) -> None:
        """Memory is short: drop all photos, and keep half as much from now on."""
        for coming in self._coming.values():
            coming.cancel()
        self._kept, self._coming, self._held_whole = {}, {}, False
        self.limit = self._room = self.limit // 2

    def _key(self, index: int, scale: float) -> _Key:
        camera = self.views[index].camera.scaled(scale)
        return index, camera.width, camera.height

    def _fetch(self, key: _Key) -> Photo:
        if key in self._kept:
            return self._kept[key]
        if self._held_whole and key != (full := self._key(key[0], 1)):
            photo = _shrink(self._fetch(full), *key[1:])
        else:
            coming = self._coming.pop(key, None)
            photo = self._read(key) if coming is None or coming.cancel() else coming.result()
        # Where most visits would miss anyway, the memory is better left to the model.
        if photo.bytes <= min(self._room, _OVERFLOW * self.limit / len(self)):
            self._room -= photo.bytes
            self._kept[key] = photo
        return photo

    def _read(self, key: _Key) -> Photo:
        index, width, height = key
        view, is_full = self.views[index], key == self._key(index, 1)
        pixels = view.read_reduced(width, height) if self._large and not is_full else None
        planes, mask = np.stack(cv2.split(view.read_picture() if pixels is None else pixels)), view.read_mask()
        pose = torch.from_numpy(view.camera.pose).to(self.device, torch.float32)
        return _photo(view.camera, pose, planes, mask, width, height)


def _most_bytes(key: _Key) -> int:
    return 4 * key[1] * key[2]


def _shrink(photo: Photo, width: int, height: int) -> Photo:
    mask = None if photo.mask is None else photo.mask.cpu().numpy()
    return _photo(photo.camera, photo.pose, photo.pixels.cpu().numpy(), mask, width, height)


def _photo(camera: Camera, pose: Tensor, planes: np.ndarray, mask: np.ndarray | None, width: int, height: int) -> Photo:
    """At that size, on the pose's device. Each new pixel is the mean over its area.

    Colour is weighted by alpha, and any ignored part spoils a pixel.
    """

    def mean(plane: np.ndarray) -> np.ndarray:
        return cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA)

    if planes.shape[1:] != (height, width):
        if len(planes) == 4:
            alpha = mean(planes[3])
            weighted = (mean(cv2.multiply(plane, planes[3], scale=1 / 255)) for plane in planes[:3])
            planes = np.stack([*(cv2.divide(plane, alpha, scale=255) for plane in weighted), alpha])
        else:
            planes = np.stack([mean(plane) for plane in planes])
    if mask is not None and mask.shape != (height, width):
        mask = mean(mask.astype(np.float32)) > 0.9999
    kept = None if mask is None else torch.from_numpy(mask).to(pose.device)
    return Photo(camera.resized(width, height), pose, torch.from_numpy(planes).to(pose.device), kept)
