import numpy as np

from nvs.capture.pairs import choose_pairs, choose_posed_pairs, rank_partners
from nvs.capture.sift import root_sift
from tests.capture.datasets import look_at, ring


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


def test_a_close_up_finds_the_few_wider_views_that_share_a_little_with_it():
    generator = np.random.default_rng(0)
    images = root_sift(generator.integers(256, size=(43 * 300, 128))).reshape(43, 300, 128)
    images[41, 100:] = images[40, 100:]  # The close-ups look like each other.
    images[7, :12], images[30, :6], images[19, 50:58] = images[40, :12], images[40, 20:26], images[41, :8]
    assert list(rank_partners([40, 41, 42], range(40), images.__getitem__)) == [[7, 30], [19], []]


def test_a_partner_is_found_among_more_pictures_than_are_matched():
    images = root_sift(np.random.default_rng(0).integers(256, size=(301 * 60, 128))).reshape(301, 60, 128)
    images[270, :30] = images[300, :30]
    assert list(rank_partners([300], range(300), images.__getitem__)) == [[270]]


def test_posed_pictures_pair_with_their_neighbours_in_any_order_and_at_any_scale():
    places = np.random.default_rng(0).permutation(200)
    poses = np.array(ring(200))[places]
    poses[:, :3, 3] = poses[:, :3, 3] * 1e3 + 5e6
    pairs = choose_posed_pairs(poses)
    gaps = np.array([min(gap := abs(places[first] - places[second]), 200 - gap) for first, second in pairs])
    assert np.sum(gaps == 1) == 200
    assert 5 <= gaps.max() <= 8
    assert len(pairs) <= 7 * 200


def test_cameras_in_one_place_or_back_to_back_are_not_paired():
    left, right, behind = look_at((-1, -9, 0)), look_at((1, -9, 0)), look_at((0, -9, 0), (0, -20, 0))
    assert choose_posed_pairs(np.array([left, left, right, behind])) == [(0, 2), (1, 2)]
    assert choose_posed_pairs(np.array([left, left])) == []
