"""This module measures depth: it matches every view, and keeps what other views confirm (geometric consistency)."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs import progress
from nvs.geometry.camera import Camera
from nvs.meshing.parallel import map_views
from nvs.meshing.stereo.matcher import Matcher
from nvs.meshing.stereo.patch_match import Match, patch_match
from nvs.meshing.stereo.views import COARSEST_STRIDE, unproject
from nvs.models.tangent_planes import plane_normals, with_slopes

TOLERANCE = 2.0  # in the footprints of a map's pixels, on a surface that faces the camera

_MAX_SLOPE = 3.0
_MIN_SCORE = 0.45
_WINDOW, _MIN_MEAN_COUNT = 7, 0.8
_MIN_CONSISTENT, _OVERRULING_MEAN_COUNT = 3, 1.6
_MIN_POINTS = 30  # from which a view's sources are chosen again
_EDGE_JUMP = 25.0  # in footprints, across a fine patch
_FINE_RADIUS, _COARSE_RADIUS = 2, 7  # of the patches, in a map's pixels


@dataclass(frozen=True, eq=False)
class Measurement:
    inv_depth: np.ndarray  # float32 [H, W]; 0 where nothing is measured
    normal: np.ndarray  # float16 [3, H, W] in the project frame


def measure(matcher: Matcher, sparse_points: np.ndarray) -> list[Measurement]:
    """A coarse first pass finds what each view really shows, so that the second has good sources and starts."""
    views, device = matcher.views, matcher.device
    seeds = np.column_stack([sparse_points, np.tile((0, 0, 1), (len(sparse_points), 1))])
    indices = progress.track("Choosing views to match", range(len(views)))
    matches = list(map_views(lambda index: patch_match(matcher, index, [seeds], COARSEST_STRIDE), indices, device))
    clouds = []
    for match, planes in zip(matches, _confirmed(matcher, matches), strict=True):
        found, normals = (planes[0] > 0).cpu().numpy(), plane_normals(match.camera, planes).cpu().numpy()
        clouds.append(np.column_stack([unproject(match.camera, planes[0].cpu().numpy(), found), normals[:, found].T]))
    for index, cloud in enumerate(clouds):
        if len(cloud) >= _MIN_POINTS:
            matcher.choose_neighbors(index, cloud[:, :3])

    def match_finely(index: int) -> Match:
        neighbors = (clouds[other] for other in matcher.neighbors[index][:3])
        return patch_match(matcher, index, [seeds, clouds[index], *neighbors])

    indices = progress.track("Matching the photos", range(len(views)))
    confirmed = _confirmed(matcher, list(map_views(match_finely, indices, device)))
    priors = [with_slopes(matcher.on_device(view.prior)) for view in views]
    return list(map_views(lambda index: _against_prior(matcher, index, confirmed, priors), range(len(views)), device))


def _against_prior(matcher: Matcher, index: int, confirmed: Sequence[Tensor], priors: Sequence[Tensor]) -> Measurement:
    """Choose between a view's confirmed matches and the model's depth. Both come as planes [3, H, W] of each view."""
    view, planes, prior = matcher.views[index], confirmed[index], priors[index][0]

    def count(inv_depth: Tensor, maps: Sequence[Tensor]) -> Tensor:
        others = [(matcher.views[other].camera, maps[other]) for other in matcher.neighbors[index]]
        return count_views(view.camera, inv_depth, others)[0]

    # The best of many tries often matches well by chance, so a model that agrees with itself takes more to overrule.
    differs = (planes[0] - prior).abs() > prior * (2 * TOLERANCE / view.camera.fx)
    consistent = count(prior * (differs & (planes[0] > 0)), priors) >= _MIN_CONSISTENT
    doubtful = consistent & ~_well_supported(count(planes[0], confirmed), _OVERRULING_MEAN_COUNT)
    # Patches are too coarse for thin parts, and lend an edge's depth to what lies beside it.
    at_edge, near_edge = _edges(view.camera, view.prior, prior.device)
    found = planes[0] * ~(doubtful | (consistent & near_edge))
    confirms = ((found == 0) | at_edge) & _well_supported(count(prior, confirmed)) & (matcher.on_device(view.valid) > 0)
    normal = torch.where(found > 0, plane_normals(view.camera, planes), matcher.on_device(view.prior_normal))
    return Measurement(*(each.cpu().numpy() for each in (torch.where(confirms, prior, found), normal.half())))


def _confirmed(matcher: Matcher, matches: Sequence[Match]) -> list[Tensor]:
    """Return each view's planes, with zeros where they match badly or too few of its neighbors agree."""
    good = [match.planes * (match.score > _MIN_SCORE) for match in matches]

    def confirm(index: int) -> Tensor:
        others = [(matches[other].camera, good[other]) for other in matcher.neighbors[index]]
        return good[index] * _well_supported(count_views(matches[index].camera, good[index][0], others)[0])

    return list(map_views(confirm, range(len(matches)), matcher.device))


def _well_supported(counts: Tensor, least: float = _MIN_MEAN_COUNT) -> Tensor:
    """False matches also find a view that agrees, but in speckles, so the `counts` [H, W] are judged in a window."""
    nearby = functional.avg_pool2d(counts.clamp(max=3).float()[None], _WINDOW, 1, _WINDOW // 2, count_include_pad=False)
    return (counts > 0) & (nearby[0] > least)


def _edges(camera: Camera, inv_depth: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return where [H, W] a fine patch spans a jump in depth, and where a coarse one does."""
    jumps = cv2.morphologyEx(inv_depth, cv2.MORPH_GRADIENT, np.ones((2 * _FINE_RADIUS + 1,) * 2, np.uint8))
    fine = jumps > (inv_depth + jumps / 2) * (_EDGE_JUMP / camera.fx)
    coarse = cv2.dilate(fine.view(np.uint8), np.ones((2 * (_COARSE_RADIUS - _FINE_RADIUS) + 1,) * 2, np.uint8)) > 0
    return torch.from_numpy(fine).to(device), torch.from_numpy(coarse).to(device)


def count_views(camera: Camera, inv_depth: Tensor, others: Sequence[tuple[Camera, Tensor]]) -> Tensor:
    """Count [2, H, W] the `others` whose planes [3, H, W] meet each point of an `inv_depth` map, and those beyond it.

    An inverse depth of 0 does neither.
    """
    rows, columns = torch.nonzero(inv_depth > 0, as_tuple=True)
    points = torch.stack([columns + 0.5, rows + 0.5, torch.ones_like(rows), inv_depth[rows, columns]])
    counts = rows.new_zeros(2, len(rows), dtype=torch.uint8)
    for other, planes in others:
        x, y, ratio = inv_depth.new_tensor(camera.transfer(other)) @ points
        inverse = ratio.clamp(min=1e-6).reciprocal_()
        x, y, expected = x * inverse, y * inverse, points[3] * inverse
        left, top = x.clamp(0, other.width - 1).floor_(), y.clamp(0, other.height - 1).floor_()
        at = (top * other.width + left).int()
        found, by_x, by_y = (part.flatten().index_select(0, at) for part in planes)
        dx, dy = x - left - 0.5, y - top - 0.5
        slope = torch.minimum(by_x.abs() + by_y.abs(), found * (_MAX_SLOPE / other.fx))
        errors = (found + by_x * dx + by_y * dy - expected) / (found * (TOLERANCE / other.fx) + slope)
        shown = (torch.maximum(dx.abs_(), dy.abs_()) <= 0.5) & (found > 0)
        counts[0] += shown & (errors.abs() < 1)
        counts[1] += shown & (errors <= -1)
    maps = counts.new_zeros(2, *inv_depth.shape)
    maps[:, rows, columns] = counts
    return maps
