"""This is multi-view stereo from start to end: measure depth, find the planes, and complete each view's map."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nvs import progress
from nvs.geometry.camera import Window
from nvs.kernels.devices import meshing_device
from nvs.meshing.parallel import map_views
from nvs.meshing.stereo.completion import (
    CONSTRAINED,
    MEASURED,
    CompletedDepth,
    as_measured,
    complete,
    complete_from_prior,
)
from nvs.meshing.stereo.matcher import Matcher
from nvs.meshing.stereo.measurement import count_views, measure
from nvs.meshing.stereo.planar import find_planar_regions
from nvs.meshing.stereo.views import load_view
from nvs.models.base import Model
from nvs.models.tangent_planes import with_slopes
from nvs.project.views import View

_MIN_PHOTO_SIDE = 256  # In smaller photos a patch spans whole objects, and the model is the better judge.
_MIN_TYPICAL_PARALLAX = 0.06
_NOTABLE_LOSS = 0.4
_MIN_MEASURED_SHARE = 0.02  # of the pixels at which the model shows a surface


@dataclass(frozen=True, eq=False)
class Stereo:
    matcher: Matcher
    maps: Sequence[CompletedDepth]


def stereo_depth(
    model: Model,
    views: Sequence[View],
    windows: Sequence[Window],
    has_alpha: bool,
    sparse_points: np.ndarray,
    close_up: bool,
    fill: bool,
) -> Stereo | None:
    """Return the depth of a window of each view. It is None if the photos give stereo nothing to measure.

    Without `fill` it is the depth as measured, with no planes and with all its gaps.
    """
    if np.median([max(view.camera.width, view.camera.height) for view in views]) < _MIN_PHOTO_SIDE:
        if not fill:
            progress.note("The photos are too small for stereo, so the model's depth stands in for measurements.")
        return None
    pairs = progress.track("Reading the photos", list(zip(views, windows, strict=True)))
    loaded = [load_view(model, view, window, len(views), not has_alpha, close_up) for view, window in pairs]
    matcher = Matcher(loaded, meshing_device(model.device))
    if matcher.typical_parallax() < _MIN_TYPICAL_PARALLAX:
        progress.note("The photos are too close together for stereo, so the model's depth is not checked.")
        return None
    measurements = measure(matcher, sparse_points)
    shown = sum(np.count_nonzero(view.valid & (view.prior > 0)) for view in loaded)
    if sum(np.count_nonzero(each.inv_depth) for each in measurements) <= _MIN_MEASURED_SHARE * shown:
        progress.note("The photos are too plain for stereo, so the model's depth is not checked.")
        return None
    if not fill:
        return Stereo(matcher, list(map(as_measured, loaded, measurements)))
    if 2 * sum(view.has_alpha for view in loaded) > len(loaded):
        return Stereo(matcher, [complete_from_prior(matcher, *pair) for pair in enumerate(measurements)])
    with progress.task("Finding planes"):
        regions = find_planar_regions(matcher, measurements)
    indices = progress.track("Bridging plain surfaces", range(len(views)))
    completed = map_views(lambda index: complete(matcher, index, measurements[index], regions), indices, matcher.device)
    maps = _without_unconfirmed(matcher, list(completed))
    if (lost := 1 - sum(np.count_nonzero(each.inv_depth) for each in maps) / shown) > _NOTABLE_LOSS:
        progress.note(
            f"The photos do not bear out {lost:.0%} of the model's depth, so that is left out. --no-stereo keeps it."
        )
    return Stereo(matcher, maps)


def _without_unconfirmed(matcher: Matcher, maps: Sequence[CompletedDepth]) -> list[CompletedDepth]:
    """Drop interpolated depth that more views see through than agree with. Bridged depth needs one more to agree."""
    planes, results = [with_slopes(matcher.on_device(each.inv_depth)) for each in maps], []
    for view, depth, neighbors in zip(matcher.views, maps, matcher.neighbors, strict=True):
        doubtful = depth.confidence < MEASURED
        others = [(matcher.views[other].camera, planes[other]) for other in neighbors]
        agreeing, beyond = count_views(view.camera, matcher.on_device(depth.inv_depth * doubtful), others).cpu().numpy()
        keep = ~doubtful | (agreeing >= beyond + (depth.confidence < CONSTRAINED))
        results.append(
            CompletedDepth(
                depth.inv_depth * keep, depth.confidence * keep, depth.is_prior & keep, depth.is_planar & keep
            )
        )
    return results
