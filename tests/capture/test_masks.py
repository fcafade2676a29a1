import numpy as np
import pytest
from PIL import Image, ImageOps

from nvs.api.process import process
from nvs.capture.images.masks import read_mask
from nvs.errors import NvsError
from nvs.project.directory import open_project
from tests.capture.datasets import edit_json, ring, save, write_transforms_scene
from tests.capture.reading import add_model, add_pictures, read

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


def as_shown(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("posed", [True, False])
@pytest.mark.parametrize("drawn", ["tagged", "upright", "stored"])
def test_a_mask_covers_the_same_pixels_under_every_exif_orientation(tmp_path, orientation, posed, drawn):
    stored = np.zeros((48, 64), np.uint8)
    stored[5:15, 8:30] = 255
    source = write_transforms_scene(tmp_path / "source", ring(1), ["images/0.png"])
    upright = as_shown(save(source / "images/0.png", stored, orientation))
    save(tmp_path / "m/0.png", upright if drawn == "upright" else stored, orientation if drawn == "tagged" else None)
    shot = read(source if posed else source / "images", tmp_path / "m")[0].shots[0]
    np.testing.assert_array_equal(read_mask(shot.masks[0], shot), stored if posed else upright)


def test_masks_that_show_no_edge_follow_those_whose_shape_tells(tmp_path):
    source = write_transforms_scene(tmp_path / "source", ring(2))
    for name, orientation in ("0.png", 3), ("1.png", 6):
        save(source / "images" / name, np.full((48, 64), 90, np.uint8), orientation)
        save(tmp_path / "m" / name, as_shown(save(tmp_path / "tagged.png", RIGHT, orientation)))
    capture, notes = read(source, tmp_path / "m")
    np.testing.assert_array_equal([read_mask(shot.masks[0], shot) for shot in capture.shots], [RIGHT] * 2)
    (tmp_path / "m/1.png").unlink()
    assert "which way round" not in notes and "which way round" in read(source, tmp_path / "m")[1]


@pytest.mark.parametrize("kind", ["colmap", "transforms"])
@pytest.mark.parametrize("pattern", ["masks/{}.png", "masks/{}.png.png", "Mask/{}_mask.png"])
def test_a_masks_folder_beside_a_posed_source_marks_what_to_ignore(tmp_path, kind, pattern):
    source = write_transforms_scene(tmp_path)
    if kind == "colmap":
        (source / "transforms.json").unlink()
        add_model(source / "sparse/0")
    masks = [save(source / pattern.format(number), RIGHT) for number in range(4)]
    capture, notes = read(source)
    assert [shot.masks for shot in capture.shots] == [(mask,) for mask in masks] and "--object-masks" in notes
    assert [shot.masks for shot in read(source, masks[0].parent)[0].shots] == [(mask,) for mask in masks]
    capture, notes = read(source, object_masks=masks[0].parent)
    assert [(shot.masks, shot.object_mask) for shot in capture.shots] == [((), mask) for mask in masks] and not notes


def test_masks_that_the_dataset_names_are_used_once(tmp_path):
    source = write_transforms_scene(tmp_path, ring(1))
    mask = save(source / "masks/0.png", RIGHT)
    edit_json(source / "transforms.json", lambda scene: scene["frames"][0].update(mask_path="masks/0.png"))
    assert read(source)[0].shots[0].masks == (mask,)
    assert read(source, object_masks=mask.parent)[0].shots[0].masks == ()


@pytest.mark.parametrize("folder", ["masks", "own"])
def test_a_mask_of_no_picture_is_an_error_but_not_one_of_a_picture_that_is_left_out(tmp_path, folder):
    source, given = write_transforms_scene(tmp_path), tmp_path / "own" if folder == "own" else None
    (source / "images/3.png").unlink()
    add_pictures(source / "images", ["unposed.jpg"])
    add_pictures(source / folder, ["0.png", "3.png", "unposed.png"])
    assert {f"{folder}/3.png", f"{folder}/unposed.png"} <= set(read(source, given)[0].passed_over)
    for name, words in ("1.bmp", "Save them as PNG"), ("01.png", r"match no picture: 01\.png"):
        add_pictures(source / folder, [name])
        with pytest.raises(NvsError, match=words):
            read(source, given)
        (source / folder / name).unlink()


def test_a_masks_folder_need_not_repeat_the_photos_folders_unless_names_recur(tmp_path):
    add_pictures(tmp_path, ["images/0.jpg", "images/1.jpg", "images/2.jpg", "masks/0.png"])
    assert read(tmp_path, tmp_path / "masks")[0].shots[0].masks == (tmp_path / "masks/0.png",)
    add_pictures(tmp_path, ["more/0.jpg"])
    with pytest.raises(NvsError, match="No mask in"):
        read(tmp_path, tmp_path / "masks")


def test_masks_may_lie_among_the_photos(tmp_path):
    add_pictures(tmp_path, [f"{number}.jpg{suffix}" for number in range(3) for suffix in ("", ".png")])
    capture, notes = read(tmp_path, tmp_path)
    assert [shot.masks for shot in capture.shots] == [(tmp_path / f"{number}.jpg.png",) for number in range(3)]
    assert not notes and not capture.passed_over


def test_a_folder_within_the_datasets_masks_can_be_given(tmp_path):
    add_model(tmp_path / "sparse/0")
    for folder in ("images", "masks/people", "masks/sky"):
        add_pictures(tmp_path / folder)
    capture, notes = read(tmp_path, tmp_path / "masks/people")
    assert {mask.parent.name for shot in capture.shots for mask in shot.masks} == {"people"} and "masks/sky" in notes


def test_the_mask_of_an_original_that_was_not_posed_is_no_stray(tmp_path):
    add_model(tmp_path / "sparse/0")
    for folder in ("images", "input", "masks"):
        add_pictures(tmp_path / folder)
    add_pictures(tmp_path, ["input/9.jpg", "masks/9.png"])
    assert all(shot.masks for shot in read(tmp_path)[0].shots)
    add_pictures(tmp_path, ["masks/8.png"])
    with pytest.raises(NvsError, match=r"match no picture: 8\.png\."):
        read(tmp_path)
