"""Checking each estimated camera against its matches, its neighbours in time and its GPS fix.

A doubtful camera is resected again from each of its best partners' points in turn, because pooling them lets a
look-alike or a drifting cloud win. It takes the pose that explains most of its matches. If it still fails, it goes.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pycolmap

from nvs.capture.sfm.backbone import backbone_pairs
from nvs.capture.sfm.job import JobPicture, report
from nvs.capture.sfm.mapping import adjust, reopened
from nvs.capture.sfm.match_graph import MatchGraph
from nvs.geometry.gps import gps_residuals
from nvs.geometry.outliers import gps_outliers, trajectory_outliers
from nvs.geometry.view_graph import displaced_blocks

# Shares of a camera's matches that its pose explains. Clouds and repeated patterns cost a right camera up to a third.
_DOUBTFUL, _FAILING, _BETTER = 0.75, 0.4, 0.15
_FEW_POINTS = 50
_FAR_POINTS = 10  # times as far as other cameras' points; those fix a camera's rotation, but hardly its position
_RESECTIONS, _FEWEST_INLIERS = 5, 12
_MATCHES, _GPS, _TIME = "its matches with other photos", "its GPS fix", "the photos before and after it"


@dataclass
class Checks:
    """The outcome, by image id."""

    agreement: dict[int, float] = field(default_factory=dict)
    gps_miss: dict[int, float] = field(default_factory=dict)  # metres
    doubts: dict[int, list[str]] = field(default_factory=dict)  # what the pose may contradict
    faults: dict[int, str] = field(default_factory=dict)  # what it does contradict
    placed_again: set[int] = field(default_factory=set)


def repair(
    model: pycolmap.Reconstruction,
    database: Path,
    pictures: list[JobPicture],
    options: pycolmap.IncrementalPipelineOptions,
    *,
    blocks: bool = False,
) -> Checks:
    """Move or deregister the misplaced cameras of `model`. With `blocks`, also groups that are misplaced together."""
    report("Checking the cameras", None)
    graph, by_name = MatchGraph(model, database), {each.name: each for each in pictures}
    checks = check(graph, by_name)
    displaced: set[int] = set()
    if blocks:
        pairs, matches, explained = graph.pairs()
        displaced = displaced_blocks(pairs, backbone_pairs(database, pictures, pairs, matches), matches, explained)
    suspects = sorted(checks.doubts, key=lambda each: checks.agreement[each])
    if not (displaced or checks.faults or any(_better_pose(graph, each) for each in suspects)):
        return checks
    faults, moved = dict.fromkeys(displaced, _MATCHES), set()
    with reopened(model, database, options) as mapper:

        def remove(image_id: int) -> None:
            mapper.observation_manager.deregister_frame(model.image(image_id).frame_id)
            graph.refresh()

        def place(image_id: int, pose: pycolmap.Rigid3d) -> None:
            image = model.image(image_id)
            image.frame.set_cam_from_world(image.camera_id, pose)
            mapper.observation_manager.register_frame(image.frame_id)
            mapper.triangulate_image(options.get_triangulation(), image_id)
            moved.add(image_id)
            graph.refresh()

        for image_id in displaced:
            remove(image_id)
        # The worst go first, since a misplaced camera also lowers the agreement of its partners.
        for image_id in (each for each in suspects if each not in displaced):
            if pose := _better_pose(graph, image_id):
                remove(image_id)
                place(image_id, pose)
        while displaced:  # outwards from the cameras that stayed
            image_id = max(displaced, key=graph.best_match_count)
            displaced.remove(image_id)
            if pose := _better_pose(graph, image_id):
                place(image_id, pose)
                del faults[image_id]
        if moved:
            adjust(mapper, options)
            graph.refresh()
        while (checks := check(graph, by_name)).faults:
            worst = min(checks.faults, key=lambda each: checks.agreement[each])
            faults[worst] = checks.faults[worst]
            remove(worst)
    checks.faults, checks.placed_again = faults, moved - set(faults)
    return checks


def check(graph: MatchGraph, pictures: dict[str, JobPicture]) -> Checks:
    """One doubt alone fails no camera, since a GPS fix can be stale, and a photographer can step aside for a shot."""
    images = sorted(map(graph.model.image, graph.model.reg_image_ids()), key=lambda each: pictures[each.name].order)
    ids, stated = np.array([each.image_id for each in images], int), [pictures[each.name] for each in images]
    centres = np.array([each.projection_center() for each in images]).reshape(-1, 3)
    checks = Checks({each: graph.agreement(each) for each in ids.tolist()})

    off_fix, located = np.zeros(len(ids), bool), [index for index, each in enumerate(stated) if each.fix is not None]
    errors = gps_residuals(centres[located], np.array([stated[index].fix for index in located]))
    if errors is not None:
        checks.gps_miss = dict(zip(ids[located].tolist(), errors.tolist(), strict=True))
        off_fix[located] = gps_outliers(errors)
    breaks = np.flatnonzero(np.diff([each.order for each in stated]) > len(pictures)) + 1
    jumped = np.concatenate([trajectory_outliers(part) for part in np.split(centres, breaks)])

    distances = [_point_distances(graph, *each) for each in zip(ids.tolist(), centres, strict=True)]
    usual = np.median([np.median(each) for each in distances if len(each)] or [np.inf])
    for index, image_id in enumerate(ids.tolist()):
        agreement = checks.agreement[image_id]
        found = {_MATCHES: agreement < _DOUBTFUL, _GPS: off_fix[index], _TIME: jumped[index]}
        if doubts := [cause for cause, is_found in found.items() if is_found]:
            checks.doubts[image_id] = doubts
            is_loose = np.count_nonzero(distances[index] < _FAR_POINTS * usual) < _FEW_POINTS
            is_stray = (off_fix[index] or jumped[index]) and (is_loose or len(doubts) > 1)
            if agreement < _FAILING or is_stray or (jumped[index] and stated[index].is_frame):
                checks.faults[image_id] = " and ".join(doubts)
    return checks


def _point_distances(graph: MatchGraph, image_id: int, centre: np.ndarray) -> np.ndarray:
    distances = np.linalg.norm(graph.keypoints(image_id).points - centre, axis=1)
    return distances[np.isfinite(distances)]


def _better_pose(graph: MatchGraph, image_id: int) -> pycolmap.Rigid3d | None:
    """A pose that explains clearly more of the image's matches than the one it has, if any."""
    image = graph.model.image(image_id)
    best, least = None, max(graph.agreement(image_id) + _BETTER if image.has_pose else 0, _FAILING)
    if least > 1:
        return None
    estimation = pycolmap.AbsolutePoseEstimationOptions()
    estimation.ransac.random_seed, estimation.ransac.max_num_trials = 0, 500
    estimation.ransac.max_error = 0.004 * max(image.camera.width, image.camera.height)
    for other_id in graph.partners(image_id)[:_RESECTIONS]:
        own, theirs = graph.matches[image_id][other_id].T
        points = graph.keypoints(other_id).points[theirs].astype(np.float64)
        if (known := np.isfinite(points[:, 0])).sum() < _FEWEST_INLIERS:
            continue
        pixels = graph.keypoints(image_id).pixels[own[known]].astype(np.float64)
        found = pycolmap.estimate_and_refine_absolute_pose(pixels, points[known], image.camera, estimation)
        if found and found["num_inliers"] >= _FEWEST_INLIERS:
            agreement = graph.agreement(image_id, found["cam_from_world"])
            if agreement > least:
                best, least = found["cam_from_world"], agreement
    return best
