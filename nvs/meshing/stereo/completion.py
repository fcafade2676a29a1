"""This module completes a measured depth map: it flattens its planes, and bridges the gaps between measurements.

What an unmeasured pixel shows is decided by a random walker (Grady 2006), which seldom crosses an edge of the photo:

- If it mostly reaches measurements that lie on a plane, the pixel shows the plane that is behind it.
- If it mostly reaches ones that confirm the model, the pixel takes the model's depth.
- If it nearly always reaches some measurement before it leaves the image, and those lie on a small plane of their
  own, the pixel takes that.
- Otherwise the pixel stays unknown, as the sky and open water do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import cv2
import numpy as np
import torch
from scipy.sparse import coo_array, diags_array
from scipy.sparse.linalg import splu

from nvs.meshing.stereo.measurement import TOLERANCE, Measurement, with_slopes
from nvs.meshing.stereo.patch_match import Matcher, tangent_planes
from nvs.meshing.stereo.planar import SPANNED, PlanarRegion
from nvs.meshing.stereo.views import IMAGE_SCALE, StereoView

MEASURED, PLANAR, BRIDGED = 1.0, 0.5, 0.2  # confidences

_SNAP = 2.0  # in footprints: measurements are drawn to a plane fully up to half of this, and not at all beyond it
_NEAR = 2.0  # in a plane's tolerances
_COLOR_SIGMA = 12.0  # of 255
_MIN_CONDUCTANCE = 1e-3
_WALK_LENGTH = 0.3  # of the image's mean side; a walk that goes further gives up
_IN_FRONT = 0.05  # relative: from here the model claims that something hides a plane
_FAR_BEHIND = 0.25  # and from here, that the plane has an opening
_ADJOINING_TOLERANCE = 0.08  # relative: a plane goes on past its measurements only where the model is this near it
_MAX_SAG = 0.02  # relative: how far the model may lie behind the measurements around it
_MIN_ENCLOSURE = 0.8
_MAX_SCATTER = 0.02  # relative: of measurements about the plane that bridges the gap between them
_DETAIL = 0.05  # relative
_LEAD_SIGMA = 4.0  # in pixels
_PLANE_LEAD, _STEREO_LEAD = 0.01, -0.01  # in score: what the model needs against a plane, and against other depth
_RIDGE = 1e-6
_PLANE_MARGIN = 0.15  # of a score


@dataclass(frozen=True, eq=False)
class CompletedDepth:
    inv_depth: np.ndarray  # float32 [H, W]; 0 where it is unknown
    confidence: np.ndarray  # float32 [H, W]: MEASURED, PLANAR, BRIDGED or 0
    is_prior: np.ndarray  # bool [H, W]: where the inverse depth is the model's own
    is_planar: np.ndarray  # bool [H, W]: where it is a plane's


def complete(
    matcher: Matcher, index: int, measurement: Measurement, regions: Sequence[PlanarRegion], has_alpha: bool
) -> CompletedDepth:
    """With alpha, the silhouettes bound the model and all that is opaque is surface, so nothing stays unknown."""
    view = matcher.views[index]
    prior, measured = view.prior, measurement.inv_depth > 0
    inv_depth, own_plane, planar = _snap_to_planes(view, measurement.inv_depth, regions)
    target = np.where(own_plane > 0, own_plane, planar)
    equal = _plane_matches_as_well(matcher, index, measurement, target, measured & (inv_depth != target))
    inv_depth, own_plane = np.where(equal, target, inv_depth), np.where(equal, target, own_plane)
    flat = own_plane > 0

    agrees = measurement.confirms_prior | (np.abs(prior - inv_depth) < inv_depth * (2 * TOLERANCE / view.camera.fx))
    opening = prior < planar * (1 - _FAR_BEHIND)
    exposed = (prior < planar * (1 + _IN_FRONT)) & ~opening
    unit = max(float(inv_depth.max()), 1e-30)
    x, y = np.moveaxis(view.camera.pixel_centres() / view.camera.width - 0.5, -1, 0)[:, ::2, ::2]
    terms = np.ones_like(x), x, y, inv_depth[::2, ::2] / unit
    products = [one * other for one, other in combinations_with_replacement(terms, 2)]
    at_seeds = np.stack([flat[::2, ::2], agrees[::2, ::2], *products], -1)
    at_exits = np.pad(exposed[::2, ::2, None], ((0, 0), (0, 0), (0, at_seeds.shape[2] - 1)))
    walk = np.moveaxis(_random_walk(view.color[::2, ::2], measured[::2, ::2], at_seeds, at_exits), -1, 0)
    halved = np.float32([*walk[:3], *_local_planes(walk[2:], x, y)])
    on_plane, trust, reach, local, scatter = (cv2.resize(each, prior.shape[::-1]) for each in halved)
    smooth, local = (scatter < local * _MAX_SCATTER) & (reach > _MIN_ENCLOSURE), local * unit

    gap = view.valid & ~measured & (prior > 0)
    takes_plane = gap & (planar > 0) & (on_plane > np.where(opening, 0.9, 0.5))
    takes_prior = gap & ~takes_plane & (has_alpha | ((trust > 0.5) & (prior > local * (1 - _MAX_SAG))))
    takes_local = gap & ~takes_plane & ~takes_prior & smooth
    cases = [measured, takes_plane, takes_prior, takes_local]
    completed = np.select(cases, [inv_depth, planar, prior, local]).astype(np.float32)
    is_planar = takes_plane | (flat & (inv_depth == own_plane))
    is_prior = (completed > 0) & ((completed == prior) | _prior_is_finer(matcher, index, completed, is_planar))
    confidence = np.select(cases, [MEASURED, PLANAR, BRIDGED, BRIDGED]).astype(np.float32)
    return CompletedDepth(np.where(is_prior, prior, completed), confidence, is_prior, is_planar & ~is_prior)


def _prior_is_finer(matcher: Matcher, index: int, inv_depth: np.ndarray, is_planar: np.ndarray) -> np.ndarray:
    """Tell where [H, W] the model has true detail that is too small for stereo, such as studs on a plane.

    The smallest patches are compared at both depths. They are noisy, so their lead is averaged over a neighborhood.
    """
    prior = matcher.views[index].prior
    chosen = (inv_depth > 0) & (np.abs(prior - inv_depth) < inv_depth * _DETAIL)
    rows, columns = np.nonzero(chosen)
    planes = _image_planes(matcher, inv_depth, rows, columns)
    hypotheses = torch.stack([planes, planes * matcher.on_device(prior[chosen] / inv_depth[chosen])])
    ours, models = matcher.scores(index, _image_pixels(matcher, rows, columns), hypotheses, 1).cpu().numpy()
    lead = np.zeros_like(prior)
    lead[chosen] = models - ours
    return chosen & (cv2.GaussianBlur(lead, (0, 0), _LEAD_SIGMA) > np.where(is_planar, _PLANE_LEAD, _STEREO_LEAD))


def _image_pixels(matcher: Matcher, rows: np.ndarray, columns: np.ndarray) -> torch.Tensor:
    return matcher.on_device(np.stack([columns, rows]) + 0.5) * IMAGE_SCALE


def _image_planes(matcher: Matcher, inv_depth: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> torch.Tensor:
    """Return the tangent planes [3, N] of some pixels of a map, with their derivatives by the image's pixels."""
    planes = with_slopes(matcher.on_device(inv_depth))[:, rows, columns]
    return planes / planes.new_tensor([[1], [IMAGE_SCALE], [IMAGE_SCALE]])


def _snap_to_planes(view: StereoView, inv_depth: np.ndarray, regions: Sequence[PlanarRegion]) -> tuple[np.ndarray, ...]:
    """Return the flattened `inv_depth` [H, W], that of the plane that each pixel is near, and that of the first plane.

    The last two are 0 where there is none.
    """
    first, own, residuals = np.zeros_like(inv_depth), np.zeros_like(inv_depth), np.full_like(inv_depth, np.inf)
    for region in regions:
        if (rendered := region.render(view.camera)) is not None:
            planar, covered = rendered
            height = float(region.plane.signed_distance(view.camera.position))
            residual = np.abs(inv_depth - planar) * np.float32(height * view.camera.fx)  # in footprints
            better = (residual < residuals.clip(max=_NEAR * region.tolerance)) & (planar > 0) & (inv_depth > 0)
            own, residuals = np.where(better, planar, own), np.where(better, residual, residuals)
            plausible = (covered == SPANNED) | (np.abs(view.prior - planar) < planar * _ADJOINING_TOLERANCE)
            first = np.maximum(first, planar * plausible)
    return own + (inv_depth - own) * (2 * residuals / _SNAP - 1).clip(0, 1), own, first


def _plane_matches_as_well(
    matcher: Matcher, index: int, measurement: Measurement, planar: np.ndarray, chosen: np.ndarray
) -> np.ndarray:
    """Tell which of the `chosen` pixels [H, W] match the other photos about as well at the inverse depth `planar`.

    Faint texture and reflections give measurements that stray further from a plane than those of bold texture do.
    """
    chosen = chosen & (measurement.inv_depth < planar * (1 + _IN_FRONT))
    rows, columns = np.nonzero(chosen)
    pixels = _image_pixels(matcher, rows, columns)
    own = matcher.on_device(measurement.inv_depth[chosen]), matcher.on_device(measurement.normal[:, chosen])
    plane = _image_planes(matcher, planar, rows, columns)
    hypotheses = torch.stack([tangent_planes(matcher.cameras[index], pixels, *own), plane])
    fine, coarse = (matcher.scores(index, pixels, hypotheses, IMAGE_SCALE * stride) for stride in (1, 2))
    own_score, plane_score = (fine + coarse) / 2
    chosen[rows, columns] = (plane_score > own_score - _PLANE_MARGIN).cpu().numpy()
    return chosen


def _local_planes(sums: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a plane at each pixel (x, y) [H, W]. Return its inverse depth there, and the scatter of the points about it.

    `sums` [10, H, W] are weighted sums of the products of (1, x, y, inverse depth), by rows of the upper triangle.
    """
    mean_x, mean_y, mean, xx, xy, xq, yy, yq, qq = sums[1:] / sums[0].clip(1e-12)
    xx, yy, xy = xx - mean_x**2 + _RIDGE, yy - mean_y**2 + _RIDGE, xy - mean_x * mean_y
    xq, yq, determinant = xq - mean_x * mean, yq - mean_y * mean, xx * yy - xy**2
    by_x, by_y = (xq * yy - yq * xy) / determinant, (yq * xx - xq * xy) / determinant
    return mean + by_x * (x - mean_x) + by_y * (y - mean_y), np.sqrt((qq - mean**2 - by_x * xq - by_y * yq).clip(0))


def _random_walk(color: np.ndarray, seeds: np.ndarray, at_seeds: np.ndarray, at_exits: np.ndarray) -> np.ndarray:
    """Return the expected value [H, W, C] of where a walk from each pixel ends.

    That is `at_seeds` [H, W, C] on reaching one of the `seeds` [H, W], and `at_exits` where it leaves the image or
    gives up. It is the solution of a screened Laplace equation.
    """
    color, shape = color.astype(np.float32), seeds.shape
    index = np.arange(seeds.size).reshape(shape)
    starts, ends = np.append(index[:, :-1], index[:-1]), np.append(index[:, 1:], index[1:])
    steps = np.append(*(np.abs(np.diff(color, axis=axis)) @ np.full(3, 1 / 3, np.float32) for axis in (1, 0)))
    links = coo_array((np.exp(-steps / _COLOR_SIGMA).clip(_MIN_CONDUCTANCE), (starts, ends)), shape=(seeds.size,) * 2)
    free, values = ~seeds.ravel(), (at_seeds * seeds[..., None]).reshape(seeds.size, -1)
    links = (links + links.T).tocsr()[free]
    exits = np.pad(np.zeros((shape[0] - 2, shape[1] - 2)), 1, constant_values=0.1) + 1 / (_WALK_LENGTH**2 * seeds.size)
    if free.any():
        leaks = exits.ravel()[free]
        matrix = (diags_array(links.sum(1) + leaks) - links[:, free]).tocsc()
        solver = splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        values[free] = solver.solve(links @ values + leaks[:, None] * at_exits.reshape(seeds.size, -1)[free])
    return values.reshape(*shape, -1)
