"""Global mapping and its check, on a short flight. pycolmap runs in a process of its own."""

import json

import numpy as np
import pytest

from nvs.geometry.poses import fit_similarity, transform_points
from tests.cli.running import run_python
from tests.support.flight import Flight

MAPPING = """
import json, os, sys
from pathlib import Path
from nvs.capture.sfm import intrinsics, mapping, matching
from nvs.capture.sfm.job import Job, JobImage, Preset
import copy, numpy as np, pycolmap

os.chdir(sys.argv[1])
images = [JobImage(name, 480, 360, 0, "perspective", 480.0) for name in sorted(os.listdir("../pictures"))]
job, database = Job(Preset(480, 600, 0.005, partners=6), images, 2), Path("database.db")
matching.find_features(database, job)
matching.match(database, job)
sound = mapping.map_globally(database, job)[0]
centres = {image.name: image.projection_center() for image in sound.images.values()}
stride = np.linalg.norm(np.ptp(list(centres.values()), axis=0)) / 30

def displaced(names):
    "Those cameras move, and with them their points, which the others lose: the model still fits what it observes."
    model, shift = copy.deepcopy(sound), np.array([stride, 0, 0])
    moved = {image.image_id for image in model.images.values() if image.name in names}
    for point_id in list(model.point3D_ids()):
        track = [(each.image_id, each.point2D_idx) for each in model.point3D(point_id).track.elements]
        goes = track[0][0] in moved
        model.point3D(point_id).xyz = model.point3D(point_id).xyz + goes * shift
        for image_id, index in track:
            if (image_id in moved) != goes and model.image(image_id).point2D(index).has_point3D():
                model.delete_observation(image_id, index)
    for frame in [model.image(image_id).frame for image_id in moved]:
        frame.rig_from_world = frame.rig_from_world * pycolmap.Rigid3d(pycolmap.Rotation3d(), -shift)
    model.update_point_3d_errors()
    return model

block, one = displaced(json.loads(sys.argv[2])), displaced(json.loads(sys.argv[2])[:1])
found = {"centres": {name: centre.tolist() for name, centre in centres.items()}}
found["block"] = block.num_reg_images(), block.compute_mean_reprojection_error(), mapping.passes_check(block, database)
found["sound"] = mapping.passes_check(sound, database), sound.num_reg_images()
mapping._MAX_SUSPECTS, max_suspects = 99, mapping._MAX_SUSPECTS
found["thread"] = mapping.passes_check(copy.deepcopy(block), database)
mapping._MIN_REGISTERED, mapping._MAX_SUSPECTS = 0.9, max_suspects
found["one"] = mapping.passes_check(one, database), one.num_reg_images()
bent = displaced(json.loads(sys.argv[2]))
mapping.map_incrementally = lambda *_: [bent]
images = mapping.map_images(database, job)[0].images.values()
found["straightened"] = {each.name: each.projection_center().tolist() for each in images}
mapping.map_globally = lambda *_: [displaced(json.loads(sys.argv[2]))]
found["no better"] = mapping.map_images(database, job)[0] is bent
mapping.map_globally, mapping.map_incrementally = None, lambda *_: [sound]
found["not needed"] = mapping.map_images(database, job)[0] is sound
found["as good"] = intrinsics.is_as_good(one, bent, database), intrinsics.is_as_good(one, sound, database)
mapping._MIN_GLOBAL_IMAGES = 10
mapping.map_globally, mapping.map_incrementally = lambda *_: [block], lambda *_: ["again"]
found["fallback"] = mapping.map_images(database, job)
print(json.dumps(found))
"""


def worst_error(flight, centres):
    """Return the largest distance from the truth of the camera centres, which are given by name."""
    found = np.array([centres[name] for name in flight.cameras])
    truth = np.array([camera.position for camera in flight.cameras.values()])
    return np.abs(transform_points(fit_similarity(found, truth), found) - truth).max()


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    folder, flight = tmp_path_factory.mktemp("flight"), Flight(24, width=480)
    flight.write_photos(folder / "pictures")
    (folder / "work").mkdir()
    block = sorted(flight.cameras, key=lambda name: flight.cameras[name].position[1])[:8]
    return flight, json.loads(run_python("-c", MAPPING, folder / "work", json.dumps(block))[0].splitlines()[-1])


def test_global_mapping_finds_the_cameras_and_passes_the_check(mapped):
    flight, found = mapped
    assert worst_error(flight, found["centres"]) < 6  # 1% of the altitude
    assert found["sound"] == [True, 24]


def test_a_bent_incremental_model_gives_way_only_to_a_global_one_that_fits_better(mapped):
    flight, found = mapped
    assert worst_error(flight, found["straightened"]) < 6
    assert found["no better"] and found["not needed"]


def test_a_displaced_block_that_fits_its_own_points_is_caught_and_mapped_again(mapped):
    placed, error, passed = mapped[1]["block"]
    assert placed == 24 and error < 0.5 and not passed
    assert not mapped[1]["thread"]  # even if its edge were too short to notice
    assert mapped[1]["fallback"] == ["again"]


def test_a_lone_displaced_camera_is_left_out(mapped):
    assert mapped[1]["one"] == [True, 23]


def test_a_model_that_lacks_a_camera_is_as_good_as_a_bent_one_but_not_as_a_sound_one(mapped):
    assert mapped[1]["as good"] == [True, False]
