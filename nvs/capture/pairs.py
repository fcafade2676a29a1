"""Image pairs are chosen by retrieval (VLAD, Jégou et al. 2010) or by pose, so that matching takes linear time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import numpy as np

from nvs.capture.sift import mutual_matches

_VISUAL_WORDS = 32
_VOCABULARY_SAMPLE = 20_000
_SHORTLIST, _PREEMPTIVE_FEATURES, _MIN_PREEMPTIVE_MATCHES = 100, 256, 3
_RANKS = (0, 1, 2, 3, 5, 8, 13)  # The nearest cameras match best, and those further off give a baseline.
_ANGLE_PER_STEP = np.radians(20)  # A step is the median distance to the eighth nearest camera.
_MAX_ANGLE = np.radians(70)


def choose_pairs(count: int, descriptors: Callable[[int], np.ndarray], partners: int) -> list[tuple[int, int]]:
    """Pair each image with its neighbours in order, and with the `partners` that are most similar to it.

    `descriptors(i)` gives the RootSIFT descriptors [K, 128] of image i.
    """
    if count <= 2 * partners:
        return list(combinations(range(count), 2))
    pairs = {(first, first + step) for step in range(1, partners // 3 + 1) for first in range(count - step)}
    for first, row in enumerate(_similarities(_vlad(count, descriptors))):
        row[first] = -np.inf
        ranked = np.argsort(-row)
        # A burst of near-identical frames would only pick itself, so a few partners come from further down.
        for second in (*ranked[:partners], *ranked[partners : -1 : max(2, partners // 2)][1:3]):
            pairs.add((min(first, int(second)), max(first, int(second))))
    return sorted(pairs)


def rank_partners(
    queries: Sequence[int], candidates: Sequence[int], descriptors: Callable[[int], np.ndarray]
) -> Iterator[list[int]]:
    """Yield for each query the candidates that may overlap it, the likeliest first.

    VLAD compares whole images, so it misses a close-up's place in a wider view. Here it only makes a shortlist, which
    is ranked by preemptive matching (Wu 2013): by the matches among the largest features alone.
    `descriptors(i)` gives the RootSIFT descriptors [K, 128] of image i, the largest features first.
    """
    images = [*queries, *candidates]
    largest = {each: _unit(descriptors(each)[:_PREEMPTIVE_FEATURES].astype(np.float32)) for each in images}
    vectors = _vlad(len(images), lambda index: largest[images[index]])
    for query, vector in zip(queries, vectors, strict=False):
        shortlist = [candidates[index] for index in np.argsort(-(vectors[len(queries) :] @ vector))[:_SHORTLIST]]
        shortlist = [each for each in shortlist if len(largest[each]) and len(largest[query])]
        votes = {each: len(mutual_matches(largest[query] @ largest[each].T)[0]) for each in shortlist}
        yield sorted((each for each in votes if votes[each] >= _MIN_PREEMPTIVE_MATCHES), key=lambda each: -votes[each])


def choose_posed_pairs(poses: np.ndarray) -> list[tuple[int, int]]:
    """Pair each of the cameras [N, 4, 4] with a few that stand near it, but not in its place, and face its way."""
    positions, backs = poses[:, :3, 3], poses[:, :3, 2]
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    angles = np.arccos(np.clip(backs @ backs.T, -1, 1))
    usable = (distances > 1e-6 * distances.max(initial=0)) & (angles < _MAX_ANGLE)
    if not usable.any():
        return []
    step = np.median([np.sort(row[near])[:8][-1] for row, near in zip(distances, usable, strict=True) if near.any()])
    pairs = set()
    for first, costs in enumerate(distances / step + angles / _ANGLE_PER_STEP):
        ranked = [int(second) for second in np.argsort(costs, kind="stable") if usable[first, second]]
        pairs |= {(min(first, ranked[rank]), max(first, ranked[rank])) for rank in _RANKS if rank < len(ranked)}
    return sorted(pairs)


def _similarities(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of the similarity matrix, computed in blocks so that memory does not grow with its square."""
    for start in range(0, len(vectors), 256):
        yield from vectors[start : start + 256] @ vectors.T


def _vlad(count: int, descriptors: Callable[[int], np.ndarray]) -> np.ndarray:
    """Return one unit VLAD vector for each image, over a vocabulary that is learned from these images."""
    generator = np.random.default_rng(0)
    share = _VOCABULARY_SAMPLE // count + 1
    sample = np.concatenate([generator.permutation(descriptors(index))[:share] for index in range(count)])
    if len(sample) < _VISUAL_WORDS:
        return np.zeros((count, 1))
    sample = sample.astype(np.float32)
    words = generator.choice(sample, _VISUAL_WORDS, replace=False)
    for _ in range(10):  # k-means
        residuals, members = _residuals(sample, words)
        words += residuals / np.maximum(members, 1)
    vectors = np.stack([_unit(_residuals(descriptors(index).astype(np.float32), words)[0]) for index in range(count)])
    return _unit(vectors.reshape(count, -1))


def _residuals(descriptors: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each visual word the summed residuals [W, 128] of its descriptors, and their number [W, 1]."""
    nearest = np.argmax(descriptors @ words.T - np.sum(words**2, axis=1) / 2, axis=1)
    belongs = (np.arange(len(words))[:, None] == nearest).astype(np.float32)
    members = belongs.sum(1, keepdims=True)
    return belongs @ descriptors - members * words, members


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
