"""Fitting the camera's processing to one photo, with the model held fixed, by Gauss-Newton on a sample of pixels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from nvs.models.base import Model, Viewpoint
from nvs.models.exposure import exposed, grid_weights
from nvs.project.corrections import Exposure
from nvs.project.photos import PhotoCache
from nvs.project.views import View

_LONG_SIDE = 400  # pixels
_SAMPLES = 2000
_ITERATIONS = 6
# The errors of neighbouring pixels are far from independent, so against the prior a photo counts as so many pixels.
_INDEPENDENT_PIXELS = 100
_MIN_VARIANCE = 1e-6  # of a parameter's prior, and of a pixel's error


class PhotoSample:
    """This compares some opaque pixels of a view's photo with the model's rendering, under any exposure."""

    def __init__(self, model: Model, view: View, has_alpha: bool, left_half: bool = False) -> None:
        scale = min(1, _LONG_SIDE / max(view.camera.width, view.camera.height))
        photo = PhotoCache([view], torch.device("cpu"), limit=0).get(0, scale)
        pixels, self._camera = photo.pixels.numpy(), photo.camera
        counted = (pixels[3:] == 255).all(0) & (True if photo.mask is None else photo.mask.numpy())
        if left_half:
            counted[:, photo.camera.width // 2 - 1 :] = False  # The next column may hold some of the right half.
        chosen = np.flatnonzero(counted)
        self._chosen = np.random.default_rng(0).choice(chosen, min(len(chosen), _SAMPLES), replace=False)
        self._photo = pixels[:3].reshape(3, -1)[:, self._chosen] / 255
        self._rendering = rendering = model.render(Viewpoint(photo.camera), geometry=True)
        self._behind = 1 - rendering.alpha if has_alpha else 0.0
        assert rendering.geometry is not None
        self._normals = self._select(rendering.geometry.normal)
        y, x = np.divmod(self._chosen, photo.camera.width)
        rows, columns = (grid_weights(size, torch.device("cpu")).numpy() for size in counted.shape)
        self._nodes = np.einsum("ni,nj->ijn", rows[y], columns[x]).reshape(rows.shape[1] ** 2, -1)

    def __len__(self) -> int:
        return len(self._chosen)

    def _select(self, image: torch.Tensor) -> np.ndarray:
        return np.nan_to_num(image.flatten(1).cpu().numpy()[:, self._chosen].astype(np.float64))

    def linearized(self, exposure: Exposure) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the photo less the model, [3 N], and the model's Jacobians [3 N, size] by the gains and by each part.

        The Jacobians are those of a straight response, which is near enough for Gauss-Newton.
        """
        color = self._select(exposed(self._rendering, self._camera, exposure, self._behind))
        derivatives = {  # [size, 3, N] each
            "log_gains": np.eye(3)[..., None] * color,
            "tone": np.stack([-(color**2), np.ones_like(color)]),
            "local_gains": self._nodes[:, None] * color,
            "light": self._normals[:, None] * color,
        }
        return (self._photo - color).ravel(), {
            name: each.reshape(len(each), -1).T for name, each in derivatives.items()
        }


def fit_exposure_to(sample: PhotoSample, expected: Exposure, others: Sequence[Exposure]) -> Exposure:
    """Return the most probable gains and parts, under a Gaussian prior about `expected`, as wide as `others`."""
    if not len(sample):
        return expected
    names = list(expected.parts)

    def as_vector(exposure: Exposure) -> np.ndarray:
        return np.concatenate([exposure.log_gains, *(exposure.parts[name] for name in names)])

    spread, found = np.array([as_vector(each) for each in others]), expected
    precision = np.linalg.inv(spread.T @ spread / len(spread) + _MIN_VARIANCE * np.eye(spread.shape[1]))
    for _ in range(_ITERATIONS):
        errors, by_name = sample.linearized(found)
        jacobians = [by_name[name] for name in ("log_gains", *names)]
        jacobian, values = np.hstack(jacobians), as_vector(found)
        weight = _INDEPENDENT_PIXELS / (errors @ errors + _MIN_VARIANCE * len(errors))
        pull = weight * jacobian.T @ errors + precision @ (as_vector(expected) - values)
        values += np.linalg.solve(weight * jacobian.T @ jacobian + precision, pull).clip(-0.5, 0.5)
        log_gains, *parts = np.split(values, np.cumsum([each.shape[1] for each in jacobians[:-1]]))
        found = replace(found, log_gains=log_gains, parts=dict(zip(names, parts, strict=True)))
    return found
