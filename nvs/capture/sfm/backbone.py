"""Mapping along a spanning tree of the view graph, the backbone, keeps symmetric scenes from folding.

The two sides of a can, or two wings of a building, match each other (doppelgangers; Cai et al. 2023). Incremental
mapping then puts the cameras of one side on the other. Such pairs are rarely neighbours in time, or each other's best
match. So the model is first built from the pairs along a spanning tree of those, and only then are loops closed.
"""

import shutil
from pathlib import Path

import numpy as np
import pycolmap

from nvs.capture.sfm.job import Job, report
from nvs.capture.sfm.mapping import bundle_adjust, map_images, map_incrementally, open_mapper
from nvs.capture.sfm.match_graph import MatchGraph, verified_pairs
from nvs.geometry.view_graph import near_on_tree, spanning_tree

_MAX_HOPS = 6  # along the tree, between the images of a pair
_MIN_SEQUENTIAL = 0.8  # the share of consecutive images that must match, for their order to mean something
_MAX_PARALLAX = np.radians(60)  # SIFT matches hardly anything across more
_MIN_INLIER_RATIO = 0.25  # a pair with a lower inlier ratio contradicts the model
_MAX_LOOP_OUTLIERS = 0.25  # the share of the loop-closing matches that may stay outliers


def map_along_backbone(database: Path, job: Job) -> tuple[pycolmap.Reconstruction, Path] | None:
    """Return the model and a copy of the database without doppelgangers, or None if under half are registered."""
    pairs, matches = verified_pairs(database)
    distant = pairs[~near_on_tree(pairs, backbone_pairs(database, job, pairs, matches), _MAX_HOPS)]
    models = map_images(_without(database, distant), job)
    if not models or 2 * (model := models[0]).num_reg_images() < len(job.images):
        return None
    report("Closing loops", None)
    graph = MatchGraph(model, database)
    registered = [(first, second) for first, second in distant.tolist() if second in graph.matches[first]]
    doppelgangers = {
        pair for pair in registered if graph.parallax(*pair) > _MAX_PARALLAX and _is_contradicted(graph, *pair)
    }
    pruned = _without(database, np.array(sorted(doppelgangers)))
    with open_mapper(model, pruned) as mapper:
        bundle_adjust(mapper, job)
    graph.refresh()
    loops = [(len(graph.matches[a][b]), graph.inliers(a, b)) for a, b in registered if (a, b) not in doppelgangers]
    total, inliers = np.sum([(0, 0), *loops], 0)
    if total - inliers > _MAX_LOOP_OUTLIERS * total:  # There is too much drift, or doppelgangers face the same way.
        again = map_images(pruned, job)
        if again and is_better(again[0], model, database, job, ties=True):
            return again[0], pruned
    if model.num_reg_images() < len(job.images):
        model = next(iter(map_incrementally(pruned, job, model)), model)
    return model, pruned


def broken_edges(model: pycolmap.Reconstruction, database: Path, job: Job) -> int:
    """Count the edges of the backbone that the model contradicts. A fold has one at each end."""
    graph = MatchGraph(model, database)
    pairs, matches, inliers = graph.pairs()
    return int(np.sum(backbone_pairs(database, job, pairs, matches) & (inliers < _MIN_INLIER_RATIO * matches)))


def is_better(
    model: pycolmap.Reconstruction, rival: pycolmap.Reconstruction, database: Path, job: Job, *, ties: bool = False
) -> bool:
    """Tell whether `model` has nearly as many images as `rival`, and fewer broken edges (with `ties`, no more)."""
    nearly_whole = model.num_reg_images() >= 0.9 * rival.num_reg_images()
    return bool(nearly_whole and broken_edges(model, database, job) < broken_edges(rival, database, job) + ties)


def backbone_pairs(database: Path, job: Job, pairs: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Tell which pairs [P] form the backbone, which prefers consecutive images of a sequence, then most matches."""
    by_name = {each.name: each.order for each in job.images}
    with pycolmap.Database.open(database) as opened:
        orders = {image.image_id: by_name[image.name] for image in opened.read_all_images()}
    consecutive = np.array([abs(orders[first] - orders[second]) == 1 for first, second in pairs.tolist()], bool)
    in_sequence = consecutive.sum() >= _MIN_SEQUENTIAL * (len(np.unique(pairs)) - 1)
    return spanning_tree(pairs, matches + (in_sequence & consecutive) * matches.max(initial=0))


def _is_contradicted(graph: MatchGraph, first: int, second: int) -> bool:
    return graph.inliers(first, second) < _MIN_INLIER_RATIO * len(graph.matches[first][second])


def _without(database: Path, pairs: np.ndarray) -> Path:
    """Copy the database, without the verified matches of the `pairs` [P, 2]. This replaces the last such copy."""
    path = Path(shutil.copy(database, database.with_name("pruned.db")))
    with pycolmap.Database.open(path) as copy, pycolmap.DatabaseTransaction(copy):
        for first, second in pairs.tolist():
            copy.delete_two_view_geometry(first, second)
    return path
