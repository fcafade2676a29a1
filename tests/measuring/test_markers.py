"""Markers are photographed in a generated scene, on the sheet that nvs writes."""

import io
import re

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import map_coordinates

import nvs
from nvs.errors import NvsError
from nvs.measuring.markers import scale_from_markers
from nvs.project.directory import open_project
from nvs.project.views import View
from nvs.synthetic import materials
from nvs.synthetic.capture import SyntheticCapture
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Cuboid, Cylinder
from nvs.synthetic.still_life import photo_cameras

METRES = 0.13  # in a unit of the scene


def printed_sheet(folder):
    """Return the PDF's picture, and the page's width and height in metres, as the PDF itself states them."""
    pdf = nvs.scale(sheet=folder / "markers.pdf").output.read_bytes()
    points = re.search(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+) \]", pdf).groups()
    picture = Image.open(io.BytesIO(pdf[pdf.index(b"\xff\xd8\xff") : pdf.rindex(b"\xff\xd9") + 2]))
    return np.array(picture), np.array(points, float) * 0.0254 / 72


def scene_with(page, size, *others):
    """The `page` [H, W] lies at the origin, with a jar on it."""
    half, texels = size / METRES / 2, cv2.resize(page, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)

    def ink(points):
        shares = (points[:2].T * (1, -1) / half + 1) / 2
        columns, rows = (shares * texels.shape[::-1] - 0.5).T
        grey = map_coordinates(texels / np.float32(255), [rows, columns], order=1, mode="nearest")
        return np.tile(0.08 + 0.8 * grey, (3, 1))

    jar = Solid(Cylinder((0, 0, 0.2), (0.2, 0.2, 0.2)), materials.porcelain, 0.01)
    return SyntheticScene([Solid(Cuboid((0, 0, -0.002), (*half, 0.002)), ink, 0.003), jar, *others])


def photograph(scene, folder, count=6):
    cameras = SyntheticCapture(scene, photo_cameras(count, (800, 600)), noise=0.01, stops=0.3).write_photos(folder)
    return [View(name, camera, folder / name) for name, camera in cameras.items()]


def page_of(dictionary, sides):
    """Draw four markers, whose sides are in millimetres, on a page of 200 mm."""
    page = np.full((2000, 2000), 255, np.uint8)
    for number, (side, (row, column)) in enumerate(zip(sides, np.ndindex(2, 2), strict=True)):
        marker = cv2.aruco.generateImageMarker(cv2.aruco.getPredefinedDictionary(dictionary), number, 10 * side)
        page[100 + 1300 * row :, 100 + 1300 * column :][: len(marker), : len(marker)] = marker
    return page, np.array([0.2, 0.2])


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sheet")
    return photograph(scene_with(*printed_sheet(folder)), folder)


def test_nvss_own_sheet_gives_the_scale_within_its_error(views):
    scale, count = scale_from_markers(views, 0.028)
    assert count >= 8 and scale.error < 0.003
    assert scale.metres_per_unit == pytest.approx(METRES, rel=scale.error)


def test_markers_are_found_under_object_masks(tmp_path):
    """The photos are shrunk, which weighs their colours by alpha."""
    scene = scene_with(*page_of(cv2.aruco.DICT_4X4_50, [48] * 4))
    SyntheticCapture(scene, photo_cameras(4, (800, 600))).write_dataset(tmp_path / "source")
    (tmp_path / "masks").mkdir()
    for photo in (tmp_path / "source/images").iterdir():
        Image.fromarray(np.pad(np.full((80, 80), 255, np.uint8), ((260, 260), (360, 360)))).save(
            tmp_path / "masks" / f"{photo.stem}.png"
        )
    nvs.process(tmp_path / "source", project=tmp_path / "project", object_masks=tmp_path / "masks", max_size=700)
    assert np.mean(open_project(tmp_path / "project").views[0].read_picture()[..., 3] > 0) < 0.02
    assert nvs.scale(markers="48mm", project=tmp_path / "project").scale.metres_per_unit == pytest.approx(
        METRES, rel=0.02
    )


def test_markers_that_do_not_move_with_the_scene_are_refused(views):
    still = [View(view.name, view.camera, views[0].picture_path) for view in views]
    with pytest.raises(NvsError, match="must stay still"):
        scale_from_markers(still, 0.028)


def test_markers_of_another_dictionary_give_it_by_their_sides(tmp_path):
    scale, count = scale_from_markers(
        photograph(scene_with(*page_of(cv2.aruco.DICT_4X4_50, [48] * 4)), tmp_path), 0.048
    )
    assert count == 4 and scale.error < 0.01
    assert scale.metres_per_unit == pytest.approx(METRES, rel=2 * scale.error)


def test_markers_of_two_sizes_are_refused(tmp_path):
    views = photograph(scene_with(*page_of(cv2.aruco.DICT_4X4_50, [48, 48, 39, 39])), tmp_path)
    with pytest.raises(NvsError, match="not all of one size"):
        scale_from_markers(views, 0.048)
