"""Three parts of a flight were never matched with each other, and are joined. pycolmap runs in a process of its own."""

import json

import numpy as np
import pytest

from tests.capture.datasets import save
from tests.capture.test_mapping import worst_error
from tests.cli.running import run_python
from tests.support.flight import Flight

JOINING = """
import json, os, shutil, sys
from itertools import combinations
from pathlib import Path
from nvs.capture.sfm import joining, mapping, matching
from nvs.capture.sfm.job import Job, JobImage, Preset
import pycolmap

os.chdir(sys.argv[1])
names = sorted(os.listdir("../pictures"))
images = [JobImage(name, 480, 360, 0, "perspective", 480.0) for name in names]
job, database = Job(Preset(480, 500, 0.004, partners=6), images, 1), Path("database.db")
matching.find_features(database, job)
for part in json.loads(sys.argv[2]):
    matching.match_pairs(database, job, list(combinations([names.index(name) + 1 for name in part], 2)))
apart = [model.num_reg_images() for model in mapping.map_images(database, job)]
bridged = Path(shutil.copy(database, "bridged.db"))
joining.join_groups(database, job)
model = mapping.map_images(database, job)[0]
centres = {image.name: image.projection_center().tolist() for image in map(model.image, model.reg_image_ids())}
found = {"apart": apart, "centres": centres}

with pycolmap.Database.open(database) as opened, pycolmap.Database.open(bridged) as weak:
    for pair_id, geometry in zip(*opened.read_two_view_geometries()):  # Every pair between groups keeps few matches.
        if not weak.exists_matches(*(pair := pycolmap.pair_id_to_image_pair(pair_id))):
            geometry.inlier_matches = geometry.inlier_matches[:16]
            weak.write_two_view_geometry(*pair, geometry)
    found["pairs"] = opened.num_matched_image_pairs()
asked = []
joining.match_pairs = lambda path, job, pairs: asked.extend(pairs)
joining.join_groups(bridged, job)
print(json.dumps(found | {"asked": [[names[each - 1] for each in pair] for pair in asked]}))
"""


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    folder, flight = tmp_path_factory.mktemp("flight"), Flight(21, width=480)
    flight.write_photos(folder / "pictures")
    stray = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)
    save(folder / "pictures/stray.jpg", stray.repeat(4, 0).repeat(4, 1))
    (folder / "work").mkdir()
    names = sorted(flight.cameras, key=lambda name: flight.cameras[name].position[1])
    parts = names[:9], names[9:15], names[15:]
    found = json.loads(run_python("-c", JOINING, folder / "work", json.dumps(parts))[0].splitlines()[-1])
    return flight, found | {"parts": parts}


def test_separate_groups_become_one_model_with_true_cameras_and_without_the_stray_photo(joined):
    flight, found = joined
    assert found["apart"] == [9, 6, 6]
    assert sorted(found["centres"]) == sorted(flight.cameras)
    assert worst_error(flight, found["centres"]) < 6  # 1% of the altitude


def test_joining_matches_fewer_than_half_of_the_pairs_between_the_groups(joined):
    within, between = 36 + 15 + 15, 2 * 9 * 6 + 6 * 6 + 21
    assert within < joined[1]["pairs"] < within + between / 2


def test_groups_that_a_few_matches_connect_are_matched_further(joined):
    largest, neighbour, _ = joined[1]["parts"]
    assert {own for own, other in joined[1]["asked"] if other in largest} >= set(neighbour)
