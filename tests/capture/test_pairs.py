import numpy as np

from nvs.capture.pairs import choose_pairs


def test_shuffled_pictures_find_their_neighbours_among_few_pairs():
    generator, count = np.random.default_rng(0), 100
    scene = generator.integers(256, size=(count * 40 + 160, 128), dtype=np.uint8)
    places = generator.permutation(count)
    pairs = choose_pairs(count, lambda index: scene[places[index] * 40 :][:200], partners=6)
    found = {tuple(sorted(places[list(pair)])) for pair in pairs}
    assert {(place, place + 1) for place in range(count - 1)} <= found
    assert len(pairs) <= 10 * count


def test_pictures_without_features_are_still_paired_in_order():
    pairs = choose_pairs(30, lambda _: np.empty((0, 128), np.uint8), partners=6)
    assert {(index, index + 1) for index in range(29)} <= set(pairs)
    assert all(first < second for first, second in pairs)
