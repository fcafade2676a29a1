"""Mapping that look-alikes cannot fold.

The two sides of a can, or two wings of a building, match each other (doppelgangers; Cai et al. 2023). Incremental
mapping then puts the cameras of one side on the other. Such pairs are rarely neighbours in time, or each other's best
partners. So the model is first built from the pairs along a spanning tree of those, and only then are loops closed.
"""

import shutil
from pathlib import Path

import numpy as np
import pycolmap

from nvs.capture.sfm.job import Effort, JobPicture, report
from nvs.capture.sfm.mapping import adjust, incremental_options, map_incrementally, map_pictures, reopened
from nvs.capture.sfm.match_graph import MatchGraph, verified_pairs
from nvs.geometry.view_graph import near_on_tree, spanning_tree

_HOPS = 6  # along the tree, between the pictures of a pair
_IN_SEQUENCE = 0.8  # the share of consecutive pictures that must match, for their order to mean something
_WIDEST_PARALLAX = np.radians(60)  # SIFT matches hardly anything across more
_CONTRADICTED = 0.25  # the share of a pair's matches that fit, at most
_MOST_OPEN = 0.25  # the share of the loop-closing matches that may stay unexplained


def map_along_backbone(
    database: Path, pictures: list[JobPicture], effort: Effort, threads: int, free_lenses: bool
) -> tuple[pycolmap.Reconstruction, Path] | None:
    """The model, and a copy of the database without the look-alikes. None if fewer than half are placed."""
    pairs, matches = verified_pairs(database)
    distant = pairs[~near_on_tree(pairs, backbone_pairs(database, pictures, pairs, matches), _HOPS)]
    models = map_pictures(_without(database, distant), pictures, effort, threads, free_lenses)
    if not models or 2 * (model := models[0]).num_reg_images() < len(pictures):
        return None
    report("Closing loops", None)
    graph, options = MatchGraph(model, database), incremental_options(effort, threads, free_lenses)
    placed = [(first, second) for first, second in distant.tolist() if second in graph.matches[first]]
    false = {pair for pair in placed if graph.parallax(*pair) > _WIDEST_PARALLAX and _is_contradicted(graph, *pair)}
    pruned = _without(database, np.array(sorted(false)))
    with reopened(model, pruned, options) as mapper:
        adjust(mapper, options)
    graph.refresh()
    loops = [(len(graph.matches[a][b]), graph.explained(a, b)) for a, b in placed if (a, b) not in false]
    total, explained = np.sum([(0, 0), *loops], 0)
    if total - explained > _MOST_OPEN * total:  # too much drift, or look-alikes that face the same way
        again = map_pictures(pruned, pictures, effort, threads, free_lenses)
        if again and is_sounder(again[0], model, database, pictures, ties=True):
            return again[0], pruned
    if model.num_reg_images() < len(pictures):
        model = next(iter(map_incrementally(pruned, len(pictures), effort, threads, free_lenses, model)), model)
    return model, pruned


def tears(model: pycolmap.Reconstruction, database: Path, pictures: list[JobPicture]) -> int:
    """How many pairs of the backbone the model contradicts. A fold has one at each end."""
    graph = MatchGraph(model, database)
    pairs, matches, explained = graph.pairs()
    return int(
        np.count_nonzero(backbone_pairs(database, pictures, pairs, matches) & (explained < _CONTRADICTED * matches))
    )


def is_sounder(
    model: pycolmap.Reconstruction,
    rival: pycolmap.Reconstruction,
    database: Path,
    pictures: list[JobPicture],
    *,
    ties: bool = False,
) -> bool:
    """Whether `model` has nearly as many pictures as `rival`, and fewer tears; with `ties`, no more."""
    nearly_whole = model.num_reg_images() >= 0.9 * rival.num_reg_images()
    return bool(nearly_whole and tears(model, database, pictures) < tears(rival, database, pictures) + ties)


def backbone_pairs(database: Path, pictures: list[JobPicture], pairs: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Which pairs [P] form the spanning tree: consecutive pictures if they are a sequence, then the best matched."""
    by_name = {each.name: each.order for each in pictures}
    with pycolmap.Database.open(database) as opened:
        orders = {image.image_id: by_name[image.name] for image in opened.read_all_images()}
    consecutive = np.array([abs(orders[first] - orders[second]) == 1 for first, second in pairs.tolist()], bool)
    in_sequence = consecutive.sum() >= _IN_SEQUENCE * (len(np.unique(pairs)) - 1)
    return spanning_tree(pairs, matches + (in_sequence & consecutive) * matches.max(initial=0))


def _is_contradicted(graph: MatchGraph, first: int, second: int) -> bool:
    return graph.explained(first, second) < _CONTRADICTED * len(graph.matches[first][second])


def _without(database: Path, pairs: np.ndarray) -> Path:
    """A copy of the database in which the `pairs` [P, 2] have no verified matches. It replaces the last such copy."""
    path = Path(shutil.copy(database, database.with_name("pruned.db")))
    with pycolmap.Database.open(path) as copy, pycolmap.DatabaseTransaction(copy):
        for first, second in pairs.tolist():
            copy.delete_two_view_geometry(first, second)
    return path
