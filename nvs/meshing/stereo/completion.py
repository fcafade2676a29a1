"""This module completes a measured depth map: it flattens its planes, and bridges the gaps between measurements.

What an unmeasured pixel shows is decided by a random walker (Grady 2006), which seldom crosses an edge of the photo:

- If it mostly reaches measurements that lie on a plane, the pixel shows the plane that is behind it.
- If it mostly reaches ones that confirm the model, the pixel takes the model's depth.
- If it nearly always reaches some measurement before it leaves the image, and those lie on a small plane of their
  own, the pixel takes that.
- Otherwise the pixel stays unknown, as the sky and open water do.

A plane never overrules the photos. Measured relief that matches them better is kept, and a gap stays open where they
refute what would bridge it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import cv2
import numpy as np
from scipy.sparse import coo_array, diags_array
from scipy.sparse.linalg import splu

from nvs.meshing.stereo.matcher import FINEST_SPACING, Matcher
from nvs.meshing.stereo.measurement import TOLERANCE, Measurement
from nvs.meshing.stereo.planar import NEAR, SPANNED, PlanarRegion
from nvs.meshing.stereo.views import IMAGE_SCALE, StereoView
from nvs.models.tangent_planes import tangent_planes

# These are confidences. A plane, a tight ring of measurements, or the silhouettes constrain depth that is not measured.
MEASURED, CONSTRAINED, BRIDGED = 1.0, 0.5, 0.2

_SNAP = 2.0  # in footprints: measurements are drawn to a plane fully up to half of this, and not at all beyond it
_COLOR_SIGMA = 12.0  # of 255
_MIN_CONDUCTANCE = 1e-3
_WALK_LENGTH = 0.3  # of the image's mean side; a walk that goes further gives up
_IN_FRONT = 0.05  # relative: from here the model claims that something hides a plane
_FAR_BEHIND = 0.25  # and from here, that the plane has an opening
_ADJOINING_TOLERANCE = 0.08  # relative: a plane goes on past its measurements only where the model is this near it
_MAX_SAG = 0.02  # relative: how far the model may lie behind the measurements around it
_MIN_ENCLOSURE, _TIGHT_ENCLOSURE = 0.8, 0.97
_MAX_SCATTER = 0.02  # relative: of measurements about the plane that bridges the gap between them
_DETAIL = 0.05  # relative: the most by which the model's finer detail may differ
_MIN_TELLING_SCORE = 0.6  # Lower ones come by chance on plain surfaces.
_AVERAGING_SIGMA = 4.0  # in pixels
# The model's score must exceed that of a plane, or of other depth, by this much for its own depth to be kept.
_OVER_PLANE, _OVER_STEREO, _OVER_STEREO_WITH_ALPHA = 0.01, -0.04, -0.12
_RELIEF_OVER_PLANE = 0.03  # and that of measurements must exceed a plane's by this much
# A texture is bold if a patch's standard deviation exceeds this share of its mean, held between these grey levels.
_BOLD_CONTRAST, _BOLD_DEVIATIONS = 0.12, (4.0, 10.0)
_MAX_REFUTING_SHARE, _REFUTING_SIGMA = 0.3, 8.0  # of the pixels thereabouts that have a depth; the latter is in pixels
_GRAZING_SLOPE = 1.5  # the tangent of the angle between a surface and the image plane
_RIDGE = 1e-6  # for the least squares of the local planes
_PLANE_MARGIN = 0.15  # A plane that scores at most this much less than a measurement replaces it.


@dataclass(frozen=True, eq=False)
class CompletedDepth:
    inv_depth: np.ndarray  # float32 [H, W]; 0 where it is unknown
    confidence: np.ndarray  # float32 [H, W]: MEASURED, CONSTRAINED, BRIDGED or 0
    is_prior: np.ndarray  # bool [H, W]: where the inverse depth is the model's own
    is_planar: np.ndarray  # bool [H, W]: where it is a plane's


def complete(matcher: Matcher, index: int, measurement: Measurement, regions: Sequence[PlanarRegion]) -> CompletedDepth:
    view = matcher.views[index]
    prior, measured = view.prior, measurement.inv_depth > 0
    inv_depth, near_plane, snapped, planar = _flatten(matcher, index, measurement, regions)

    opening = prior < planar * (1 - _FAR_BEHIND)
    exposed = (prior < planar * (1 + _IN_FRONT)) & ~opening
    behind = inv_depth < planar * (1 - _IN_FRONT)
    votes: list[tuple[np.ndarray, np.ndarray | bool]] = [
        (near_plane & ~behind, exposed),
        (behind, True),
        (_agrees(view, inv_depth), False),
    ]
    on_plane, past_plane, trust, local, enclosure = _walk_to_measurements(view, inv_depth, votes)

    gap = view.valid & ~measured & (prior > 0)
    takes_plane = gap & (planar > 0) & (on_plane > np.where(opening, np.maximum(3 * past_plane, 0.3), 0.5))
    takes_prior = gap & (trust > 0.5) & (prior > local * (1 - _MAX_SAG))
    takes_local = gap & (enclosure > _MIN_ENCLOSURE) & ~takes_prior
    proposed = np.select([takes_plane, takes_local], [planar, local]).astype(np.float32)
    refuted = _is_refuted(matcher, index, proposed, measured)
    takes_plane &= ~refuted
    cases = [measured, takes_plane, takes_prior, takes_local & ~refuted]
    completed = np.select(cases, [inv_depth, planar, prior, local]).astype(np.float32)
    bridged = np.where(enclosure > _TIGHT_ENCLOSURE, CONSTRAINED, BRIDGED)
    confidence = np.select(cases, [MEASURED, CONSTRAINED, bridged, bridged]).astype(np.float32)
    is_planar = takes_plane | snapped
    is_prior = _matches_better(matcher, index, prior, completed, np.where(is_planar, _OVER_PLANE, _OVER_STEREO))
    return CompletedDepth(np.where(is_prior, prior, completed), confidence, is_prior, is_planar & ~is_prior)


def complete_from_prior(matcher: Matcher, index: int, measurement: Measurement) -> CompletedDepth:
    """This is for photos with alpha. Their silhouettes bound the model, so only a clearly better match overrules it."""
    view, measured = matcher.views[index], measurement.inv_depth > 0
    completed = np.where(measured, measurement.inv_depth, view.prior * view.valid)
    is_prior = _matches_better(matcher, index, view.prior, completed, _OVER_STEREO_WITH_ALPHA)
    is_prior |= ~measured & (view.prior > 0)
    confidence = np.select([measured, is_prior], [MEASURED, CONSTRAINED]).astype(np.float32)
    return CompletedDepth(np.where(is_prior, view.prior, completed), confidence, is_prior, np.zeros_like(is_prior))


def as_measured(view: StereoView, measurement: Measurement) -> CompletedDepth:
    """This is for surveys, which must hold nothing that was only inferred."""
    measured = measurement.inv_depth > 0
    is_prior = measured & (measurement.inv_depth == view.prior)
    return CompletedDepth(measurement.inv_depth, np.float32(MEASURED) * measured, is_prior, np.zeros_like(measured))


def _walk_to_measurements(
    view: StereoView, inv_depth: np.ndarray, votes: Sequence[tuple[np.ndarray, np.ndarray | bool]]
) -> list[np.ndarray]:
    """Let walks from every pixel run until they reach a measured `inv_depth` [H, W], or give up.

    Each of the `votes` is a pair of maps: what a walk counts if it reaches a measurement there, and if it gives up
    there. Return the mean of each, then the inverse depth of a plane through the walks' ends, and the chance of
    reaching one, or 0 if they stray from that plane. These maps are smooth, and so are found at half the size.
    """
    unit, half = max(float(inv_depth.max()), 1e-30), np.s_[::2, ::2]
    x, y = np.moveaxis(view.camera.pixel_centres()[half] / view.camera.width - 0.5, -1, 0)
    terms = np.ones_like(x), x, y, inv_depth[half] / unit
    products = [one * other for one, other in combinations_with_replacement(terms, 2)]
    at_seeds = np.stack([*(vote[half] for vote, _ in votes), *products], -1)
    at_exits = np.zeros_like(at_seeds)
    for channel, (_, vote) in enumerate(votes):
        at_exits[..., channel] = np.broadcast_to(vote, inv_depth.shape)[half]
    walk = np.moveaxis(_random_walk(view.color[half], inv_depth[half] > 0, at_seeds, at_exits), -1, 0)
    halved = np.array([*walk[: len(votes) + 1], *_local_planes(walk[len(votes) :], x, y)], np.float32)
    *means, reach, local, scatter = (cv2.resize(each, inv_depth.shape[::-1]) for each in halved)
    return [*means, local * unit, reach * (scatter < local * _MAX_SCATTER)]


def _is_refuted(matcher: Matcher, index: int, bridged: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Tell where [H, W] the photos speak against the inverse depth that would bridge a gap.

    A plain surface matches at no depth, but a boldly textured one matches at its own. So where such a texture does not,
    as in the crowns of trees, it lies elsewhere, unless the model has it there too. A surface at a grazing angle, such
    as a road, matches poorly even at its own depth, so there the model must also have something in front of it.
    """
    view = matcher.views[index]
    grey = view.grey.astype(np.float32)
    mean, square = (cv2.resize(each, bridged.shape[::-1], interpolation=cv2.INTER_AREA) for each in (grey, grey**2))
    mean, square = cv2.blur(mean, (3, 3)), cv2.blur(square, (3, 3))
    is_bold = square - mean**2 > (_BOLD_CONTRAST * mean).clip(*_BOLD_DEVIATIONS) ** 2
    is_grazing = view.camera.fx * np.hypot(*np.gradient(bridged)) > _GRAZING_SLOPE * bridged
    against = is_bold & (bridged > 0) & ~_agrees(view, bridged) & (~is_grazing | (view.prior > bridged))
    scores = matcher.map_scores(index, against, [matcher.planes_of(bridged, against)], IMAGE_SCALE)[0]
    against[np.nonzero(against)] = scores < _MIN_TELLING_SCORE
    known = measured | (bridged > 0)
    return _averaged(against, _REFUTING_SIGMA) > _MAX_REFUTING_SHARE * _averaged(known, _REFUTING_SIGMA)


def _agrees(view: StereoView, inv_depth: np.ndarray) -> np.ndarray:
    return np.abs(view.prior - inv_depth) < inv_depth * (2 * TOLERANCE / view.camera.fx)


def _averaged(values: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(values.astype(np.float32), (0, 0), sigma)


def _matches_better(
    matcher: Matcher, index: int, rival: np.ndarray, inv_depth: np.ndarray, needed: np.ndarray | float
) -> np.ndarray:
    """Tell where [H, W] a `rival` has true detail that an `inv_depth` map lacks, such as studs on a plane, or a ditch.

    The smallest patches are compared at both depths. They are noisy, so the rival's score less the other is
    averaged over a neighborhood, and must exceed what is `needed`.
    """
    close, same = (inv_depth > 0) & (np.abs(rival - inv_depth) < inv_depth * _DETAIL), rival == inv_depth
    chosen = close & ~same
    planes = matcher.planes_of(inv_depth, chosen)
    hypotheses = [planes, planes * matcher.on_device(rival[chosen] / inv_depth[chosen])]
    ours, rivals = matcher.map_scores(index, chosen, hypotheses, FINEST_SPACING)
    margin = np.zeros_like(rival)
    margin[chosen] = (rivals - ours) * (np.maximum(rivals, ours) > _MIN_TELLING_SCORE)
    return close & (same | (_averaged(margin, _AVERAGING_SIGMA) > needed))


def _flatten(
    matcher: Matcher, index: int, measurement: Measurement, regions: Sequence[PlanarRegion]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Move measurements onto the planes that take them, if they are near or match as well there.

    Return four maps [H, W]: the new inverse depth, where it is near a plane, where it is on one, and the inverse depth
    of the first plane that each ray meets, or 0.
    """
    view, inv_depth = matcher.views[index], measurement.inv_depth
    first, first_snapping, own = np.zeros((3, *inv_depth.shape), np.float32)
    residuals, near = np.full_like(inv_depth, np.inf), np.zeros(inv_depth.shape, bool)
    for region in regions:
        if (rendered := region.render(view.camera)) is None:
            continue
        planar, covered = rendered
        residual = region.residuals(view.camera, planar, inv_depth)
        close = residual < NEAR * region.tolerance
        plausible = (covered == SPANNED) | (np.abs(view.prior - planar) < planar * _ADJOINING_TOLERANCE)
        first, near = np.maximum(first, planar * plausible), near | close
        if region.snaps:
            better, first_snapping = close & (residual < residuals), np.maximum(first_snapping, planar * plausible)
            own, residuals = np.where(better, planar, own), np.where(better, residual, residuals)
    inv_depth = own + (inv_depth - own) * (2 * residuals / _SNAP - 1).clip(0, 1)
    target = np.where(near, own, first_snapping)
    equal = _plane_matches_as_well(matcher, index, measurement, target, (inv_depth > 0) & (inv_depth != target))
    inv_depth = np.where(equal, target, inv_depth)
    has_relief = _matches_better(matcher, index, measurement.inv_depth, inv_depth, _RELIEF_OVER_PLANE)
    on_plane = (equal | (residuals <= _SNAP / 2)) & ~has_relief
    return np.where(has_relief, measurement.inv_depth, inv_depth), near | equal, on_plane, first


def _plane_matches_as_well(
    matcher: Matcher, index: int, measurement: Measurement, planar: np.ndarray, chosen: np.ndarray
) -> np.ndarray:
    """Tell which of the `chosen` pixels [H, W] match the other photos about as well at the inverse depth `planar`.

    Faint texture and reflections give measurements that stray further from a plane than those of bold texture do.
    """
    chosen = chosen & (measurement.inv_depth < planar * (1 + _IN_FRONT))
    own = matcher.on_device(measurement.inv_depth[chosen]), matcher.on_device(measurement.normal[:, chosen])
    hypotheses = [
        tangent_planes(matcher.cameras[index], matcher.pixels_of(chosen), *own),
        matcher.planes_of(planar, chosen),
    ]
    fine, coarse = (matcher.map_scores(index, chosen, hypotheses, IMAGE_SCALE * stride) for stride in (1, 2))
    own_score, plane_score = (fine + coarse) / 2
    chosen[np.nonzero(chosen)] = plane_score > own_score - _PLANE_MARGIN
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
