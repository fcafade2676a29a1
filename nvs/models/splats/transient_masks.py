"""This keeps transients out of training: a few times in a run it updates their masks, which the steps then apply.

An update compares a sparse grid of each photo's pixels with the model; see nvs.models.transients. The step of a photo
in which it found nothing is not changed at all, and once it finds nothing in any, there are no more updates.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from nvs.distributed import Communicator
from nvs.geometry.view_selection import evenly_spaced
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.splat_layout import MEDIAN_CHANNEL
from nvs.models.exposure import squared_radii
from nvs.models.method import Step
from nvs.models.splats.exposed import expose_image, shading_normals
from nvs.models.splats.model import MAX_SH_DEGREE, SplatModel
from nvs.models.splats.pixel_grid import PixelGrid
from nvs.models.transients import SIDE, Residual, find_transients, split_transients
from nvs.project.photos import Photo, PhotoCache

_PREFIX = "transients."  # in a checkpoint
_TRANSIENT, _KEPT, _SHADOW = range(3)  # the maps: all that moves, what is trained on, and what is brightened
_MAX_GAIN = 4.0  # on a shadow
_GRID_SIDE = 128  # pixels that an update renders, along the long side
_MIN_STEPS = 50  # before the first update
# An update costs a quarter of an epoch. The next comes after so many epochs, and that many times the steps so far.
_PAUSE_IF_COMMON, _PAUSE_IF_RARE = (2, 1.5), (4, 3.0)
_NEVER = 1 << 62
# The first look is at one photo for so many of the run's steps, which takes under 1% of its time, or at so many photos.
_STEPS_PER_SAMPLE, _MIN_SAMPLE = 40, 24
_MIN_EPOCHS = 4  # A shorter run cannot spare the time, and hardly learns what only one photo shows.


class TransientMasks:
    def __init__(self, photos: PhotoCache, state: dict[str, Tensor], warm_start: bool) -> None:
        """After a `warm_start` the model is good from the outset, so the first update need not wait."""
        self._photos = photos
        # Each of the views that show transients has maps, uint8 [3, SIDE, SIDE].
        empty = torch.empty(0, 3, SIDE, SIDE, dtype=torch.uint8, device=photos.device)
        self._maps = state.get(_PREFIX + "maps", empty)
        self._views: list[int] = state.get(_PREFIX + "views", empty).tolist()
        self._shaded = self._find_shaded()
        first_update = 0 if warm_start else max(_MIN_STEPS, len(photos) // 2)
        self._next_update = int(state.get(_PREFIX + "next_update", first_update))

    def _find_shaded(self) -> list[bool]:
        return self._maps[:, _SHADOW].bool().flatten(1).any(1).tolist()

    def tensors(self) -> dict[str, Tensor]:
        numbers = {"views": self._views, "next_update": self._next_update}
        tensors = {name: torch.tensor(values, dtype=torch.int64, device="cpu") for name, values in numbers.items()}
        return {_PREFIX + name: values for name, values in (tensors | {"maps": self._maps}).items()}

    def by_name(self) -> dict[str, np.ndarray]:
        """Return bool [SIDE, SIDE] for each photo that shows transients. Shadows are among them."""
        names = (self._photos.views[view].name for view in self._views)
        return dict(zip(names, self._maps[:, _TRANSIENT].bool().cpu().numpy(), strict=True))

    def of(self, view: int, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Return the `mask` of a photo's `pixels` [C, H, W] less what hides the scene, and the cells in shadow."""
        if view not in self._views:
            return mask, None
        row = self._views.index(view)
        kept = interpolate(self._maps[row, _KEPT, None, None], pixels.shape[1:], mode="nearest-exact")[0, 0].bool()
        return kept if mask is None else kept & mask, self._maps[row, _SHADOW] if self._shaded[row] else None

    def update_is_due(self, step: Step, warm_start: bool) -> bool:
        """Ask at a round of densification. A GPU is waited for there anyway, and never between the rounds."""
        affordable = warm_start or step.expected_steps >= _MIN_EPOCHS * len(self._photos)
        return affordable and step.number >= self._next_update

    @torch.no_grad()
    def update(self, model: SplatModel, step: Step, scale: float, comm: Communicator) -> None:
        """Find the transients anew, so that what the model has learnt since is let back in. The main rank decides."""
        count, maps = len(self._photos), []
        flags = np.zeros(count + 1)  # whether each photo shows transients, and whether they are common
        with comm.sharing_oom():
            if comm.is_main:
                residuals, found, flags[-1] = self._search(model, step, scale)
                flags[list(found)] = 1
                rows = np.empty((len(found), 3, SIDE, SIDE), np.uint8)
                for row, (view, transient) in zip(rows, found.items(), strict=True):
                    hiding, shadows = split_transients(residuals[view], transient)
                    row[:] = hiding | (transient & shadows), ~hiding, shadows
                maps.append(torch.from_numpy(rows).to(model.device))
        *shown, common = comm.sum_scalars(*flags)
        (self._maps,) = comm.all_gather(maps, 1, like=self._maps.new_empty(3, SIDE, SIDE))
        self._views, self._shaded = np.flatnonzero(shown).tolist(), self._find_shaded()
        epochs, share = _PAUSE_IF_COMMON if common else _PAUSE_IF_RARE
        self._next_update = step.number + max(epochs * count, int(share * step.number)) if any(shown) else _NEVER

    def _search(
        self, model: SplatModel, step: Step, scale: float
    ) -> tuple[dict[int, Residual], dict[int, np.ndarray], bool]:
        """Return the residuals by view, and what `find_transients` gives. A short run first tries a sample of views."""
        count, residuals = len(self._photos), dict[int, Residual]()
        size = count if self._views else max(_MIN_SAMPLE, int(step.expected_steps / _STEPS_PER_SAMPLE))
        for views in (evenly_spaced(count, size), range(count)):
            missing = [view for view in views if view not in residuals]
            for view, photo in zip(missing, self._photos.iterate(missing, scale), strict=True):
                residuals[view] = _residual(model, step, view, photo)
            found, common = find_transients([residuals[view] for view in views])
            if not found or len(views) == count:
                break
        return residuals, found, common


def without_shadows(pixels: Tensor, image: Tensor, mask: Tensor, cells: Tensor) -> Tensor:
    """Return the photo's `pixels` uint8 [C, H, W], as bright as the rendered `image` in the `cells` [SIDE, SIDE].

    So a shadow's detail is trained on, and its brightness is left to the other photos. No pixel is made darker: if the
    model has learnt a shadow, the photos without it must be able to undo that.
    """
    colors, weights, size = pixels[:3].float(), mask.float(), SIDE // 2
    if len(pixels) == 4:
        weights *= pixels[3] == 255
    ours, theirs = (adaptive_avg_pool2d(each * weights, size) for each in (image.detach()[:3], colors))
    gains = 1 + (255 * ours / (theirs + 0.1) - 1).clamp(0, _MAX_GAIN - 1) * cells[::2, ::2]
    gains = interpolate(gains[None], pixels.shape[1:], mode="bilinear")[0]
    relit = pixels.clone(memory_format=torch.contiguous_format)
    relit[:3] = colors.mul_(gains).round_().clamp_(max=255)
    return relit


def _residual(model: SplatModel, step: Step, view: int, photo: Photo) -> Residual:
    """The grid's pixels are samples of the photo, as in a step. A smaller picture would have errors of its own."""
    camera, background = photo.camera, model.background
    stride = max(1, min(round(max(camera.width, camera.height) / _GRID_SIDE), camera.width, camera.height))
    grid = PixelGrid(stride, stride // 2, stride // 2)
    pose = photo.pose if step.poses is None else step.poses[view]
    lens, motion = grid.intrinsics(model.intrinsics(camera)), None if step.motions is None else step.motions[view]
    projected = project_splats(model.table, pose, lens, MAX_SH_DEGREE, motion=motion)
    image = rasterize(projected, bin_splats(projected), background, geometry=True)
    if step.exposure is not None:
        radii = grid.select(squared_radii(camera, model.device))
        params = step.exposure.photo_params(torch.tensor([view], device=model.device))
        normals = None if params.light is None else shading_normals(image, model.sky)
        image[:3] = expose_image(image, normals, params, radii, background)
    pixels, mask = grid.select_photo(photo)
    rendered, theirs = image.cpu().numpy(), pixels.cpu().numpy().transpose(1, 2, 0) / np.float32(255)
    if theirs.shape[2] == 4:
        theirs = theirs[..., :3] * theirs[..., 3:] + np.array(background, np.float32) * (1 - theirs[..., 3:])
    counted = np.ones(theirs.shape[:2], bool) if mask is None else mask.cpu().numpy()
    colors = np.nan_to_num(rendered[:3].transpose(1, 2, 0)).clip(0, 1)
    return Residual.between(camera.at(pose.cpu().double().numpy()), theirs, colors, rendered[MEDIAN_CHANNEL], counted)
