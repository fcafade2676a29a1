"""Groups of images that the view graph connects only weakly, or not at all, are matched with each other.

Retrieval pairs an image with its look-alikes, so a series of close-ups and a series of wide views may hardly be
compared. They would map as two models, or as one that bends at the few pairs between them.
"""

from pathlib import Path

import numpy as np
import pycolmap

from nvs.capture.pairs import rank_partners
from nvs.capture.sfm.job import Job, report
from nvs.capture.sfm.match_graph import MIN_MATCHES, verified_pairs
from nvs.capture.sfm.matching import match_pairs, read_largest_first
from nvs.geometry.view_graph import component_labels, spanning_tree

_WEAK = 0.25  # of the median matches along the spanning tree; a pair with fewer does not hold a group together
_PARTNERS = 5  # for each image outside the largest group
_MAX_ROUNDS = 4


def join_groups(path: Path, job: Job) -> None:
    """Match the other groups with the largest, and then the remaining ones with those that have joined it."""
    pairs, matches = verified_pairs(path)
    if not len(pairs):
        return
    is_strong = matches >= _WEAK * np.median(matches[spanning_tree(pairs, matches)])
    groups = component_labels(pairs[is_strong] - 1, len(job.images))  # by image id less 1
    joined = newest = groups == np.bincount(groups).argmax()
    for _ in range(_MAX_ROUNDS):
        if joined.all() or not newest.any():
            break
        _match_across(path, job, (np.flatnonzero(~joined) + 1).tolist(), (np.flatnonzero(newest) + 1).tolist())
        pairs, matches = verified_pairs(path)
        trusted = pairs[matches >= MIN_MATCHES] - 1
        newest = np.isin(groups, groups[trusted[joined[trusted].any(1)]]) & ~joined
        joined = joined | newest


def _match_across(path: Path, job: Job, outside: list[int], inside: list[int]) -> None:
    report("Joining groups of photos", None)
    with pycolmap.Database.open(path) as database:
        rankings = rank_partners(outside, inside, lambda each: read_largest_first(database, each))
        pairs = [(own, other) for own, ranked in zip(outside, rankings, strict=True) for other in ranked[:_PARTNERS]]
        pairs = [pair for pair in pairs if not database.exists_matches(*pair)]
    if pairs:
        match_pairs(path, job, pairs)
