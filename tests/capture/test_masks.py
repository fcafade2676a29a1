import numpy as np
import pytest

from nvs.api.process import process
from nvs.errors import NvsError
from nvs.project.directory import open_project
from tests.capture.datasets import edit_json, save, write_transforms_scene

RIGHT = np.zeros((48, 64), np.uint8)
RIGHT[:, 32:] = 255
STYLES = {
    "0.png.png": RIGHT,
    "1.PNG": RIGHT // 255,
    "2.jpg": RIGHT.repeat(2, 0).repeat(2, 1),
    "3.png": np.dstack([np.full((48, 64, 3), 90, np.uint8), RIGHT]),
}


def processed(tmp_path, option, masks, max_size=1600, **scene):
    for name, mask in masks.items():
        save(tmp_path / "masks" / name, mask)
    source = write_transforms_scene(tmp_path / "source", **scene)
    return open_project(
        process(source, project=tmp_path / "p", max_size=max_size, **{option: tmp_path / "masks"}).project
    )


def test_masks_in_every_style_mean_the_same(tmp_path):
    project = processed(tmp_path, "masks", STYLES)
    np.testing.assert_array_equal([view.read_mask() for view in project.views], [RIGHT > 0] * 4)
    assert not project.has_alpha


def test_a_mask_follows_its_picture_and_other_pictures_stay_whole(tmp_path):
    project = processed(tmp_path, "masks", {"0.png": RIGHT}, max_size=32, k1=0.2, orientation=6)
    mask = project.views[0].read_mask()
    assert mask[17:].all() and not mask[:16].any()
    assert project.views[1].read_mask().all()


def test_object_masks_become_alpha_in_png_pictures(tmp_path):
    masks = {f"{index}.png": RIGHT for index in range(4)}
    project = processed(tmp_path, "object_masks", masks, names=[f"{index}.jpg" for index in range(4)])
    assert project.has_alpha
    assert [view.name for view in project.views] == list(masks)
    np.testing.assert_array_equal(project.views[0].read_picture()[..., 3], RIGHT)


def test_the_colour_of_empty_space_does_not_bleed_into_the_object(tmp_path):
    source, stripes = write_transforms_scene(tmp_path / "source"), np.zeros((48, 64, 4), np.uint8)
    stripes[:, ::2], stripes[:, 1::2] = (200, 0, 0, 255), (0, 255, 0, 0)
    save(source / "images/0.png", stripes)
    picture = open_project(process(source, project=tmp_path / "p", max_size=32).project).views[0].read_picture()
    assert np.all(picture == (200, 0, 0, 128))


def test_a_datasets_own_masks_are_imported(tmp_path):
    source = write_transforms_scene(tmp_path / "source")
    save(source / "m.png", RIGHT)
    save(source / "images/dynamic_mask_1.png", RIGHT)
    edit_json(source / "transforms.json", lambda scene: scene["frames"][0].update(mask_path="m.png"))
    views = open_project(process(source, project=tmp_path / "p").project).views
    np.testing.assert_array_equal([views[0].read_mask(), views[1].read_mask()], [RIGHT > 0, RIGHT == 0])


@pytest.mark.parametrize(
    "option, masks, message",
    [
        ("masks", {}, "not a folder"),
        ("masks", {"other.png": RIGHT}, "No mask in"),
        ("masks", {"0.png": RIGHT[:, :48]}, "is 48x48, but 0.png is 64x48"),
        ("object_masks", {"0.png": RIGHT}, "no mask for 1.png, 2.png, 3.png"),
    ],
)
def test_masks_that_do_not_fit_are_refused(tmp_path, option, masks, message):
    with pytest.raises(NvsError, match=message):
        processed(tmp_path, option, masks)
    assert not (tmp_path / "p").exists()


def test_pictures_are_not_their_own_masks(tmp_path):
    with pytest.raises(NvsError, match="pictures themselves"):
        process(write_transforms_scene(tmp_path / "source"), project=tmp_path / "p", masks=tmp_path / "source/images")


@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_every_numbered_object_is_kept(tmp_path, kind):
    project = processed(tmp_path, "masks", {"0.png": (RIGHT // 255 * (1 + np.arange(64) % 3)).astype(kind)})
    np.testing.assert_array_equal(project.views[0].read_mask(), RIGHT > 0)
