import io
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from nvs.formats.camera_path import read_camera_path
from nvs.formats.meshes.io import MESH_FORMATS
from nvs.formats.meshes.mesh import Mesh
from nvs.formats.splats.io import write_splats
from nvs.formats.splats.metadata import SplatMetadata
from nvs.geometry.box import OrientedBox
from nvs.geometry.selection import Selection
from nvs.models.base import Focusing, Viewpoint
from nvs.project.crop import read_crop, write_crop
from nvs.project.export_frames import to_file_frame
from nvs.project.scale import Scale, write_scale
from nvs.rendering.channels import CHANNELS
from nvs.synthetic.still_life import still_life
from nvs.viewer import renderer
from nvs.viewer.scene import ViewerScene
from tests.support.exact_model import ExactModel
from tests.support.splats import psnr, random_splats
from tests.viewer.scene import BARE, CAMERAS, MODEL


def likeness(picture, channel, camera):
    truth = CHANNELS[channel](MODEL, list(map(Viewpoint, CAMERAS)))(Viewpoint(camera))
    return psnr(np.array(picture.convert("L")) / 255, np.array(Image.fromarray(truth).convert("L")) / 255)


def test_the_picture_is_coarse_and_then_that_of_the_visitors_camera(visit):
    visitor = visit(BARE, MODEL)
    assert likeness(visitor.sharp_picture(), "rgb", CAMERAS[0]) > 38
    assert visitor.pictures()[0].width < 96
    assert likeness(visitor.sharp_picture(lambda: visitor.stand_at(CAMERAS[1])), "rgb", CAMERAS[1]) > 38
    assert likeness(visitor.sharp_picture(lambda: visitor.set("Show", "Depth")), "depth", CAMERAS[1]) > 38
    assert likeness(visitor.sharp_picture(lambda: visitor.set("Show", "Normals")), "normal", CAMERAS[1]) > 38


def test_the_visitor_chooses_the_time_and_the_appearance_of_a_model_that_has_them(visit):
    class Changing(ExactModel):
        time_range, appearances, at_time, fit_appearance = (10.0, 30.0), np.array([[1.0], [2.0]]), print, print

        def render(self, viewpoint, **options):
            asked.append((viewpoint.time, None if viewpoint.appearance is None else viewpoint.appearance[0]))
            return super().render(viewpoint, **options)

    asked = []
    visitor = visit(replace(BARE, trained_on=["a.png", "b.png"]), Changing(still_life(backdrop=False)))
    visitor.sharp_picture()
    assert asked[-1] == (None, None)
    visitor.sharp_picture(lambda: visitor.set("Time", 0.25))
    visitor.sharp_picture(lambda: visitor.set("Appearance", "b.png"))
    assert asked[-1] == (15, 2)
    visitor.sharp_picture(lambda: visitor.set("Time", 500))
    assert asked[-1] == (30, 2)


def test_the_visitor_refocuses_a_light_field(visit):
    class Refocusing(ExactModel):
        focusing = Focusing(3.0, 0.0, 1.5, 6.0)

        def render(self, viewpoint, **options):
            asked.append((viewpoint.focus, viewpoint.aperture))
            return super().render(viewpoint, **options)

    asked = []
    visitor = visit(BARE, Refocusing(still_life(backdrop=False)))
    visitor.sharp_picture()
    visitor.sharp_picture(lambda: visitor.set("Aperture", 0.5))
    assert asked[-1] == pytest.approx((3.0, 0.5), rel=0.01)
    visitor.sharp_picture(lambda: visitor.set("Focus", 500))
    assert asked[-1] == pytest.approx((9.0, 0.5))


def test_a_model_without_geometry_is_shown_in_colour_alone(visit):
    class Flat(ExactModel):
        has_geometry = False

    visitor = visit(BARE, Flat(still_life(backdrop=False)))
    assert list(visitor.control("Show")["options"]) == ["Colour"]


def test_a_slow_model_gets_sharp_band_by_band(visit, monkeypatch):
    monkeypatch.setattr(renderer, "_MAX_WAIT_SECONDS", 1e-9)
    camera, sent, send = CAMERAS[0].resized(1024, 6), [], renderer.ClientRenderer._send
    wanted = replace(camera, fx=camera.fy)

    def noted(self, picture, quality):  # here, since one that a newer picture overtakes never reaches the visitor
        sent.append(Image.fromarray(picture.copy()))
        send(self, picture, quality)

    monkeypatch.setattr(renderer.ClientRenderer, "_send", noted)
    visitor = visit(BARE, MODEL, (1024, 6))
    visitor.until(lambda: sum(each.size == visitor.size for each in sent) == 6)
    visitor.until(lambda: any(likeness(each, "rgb", wanted) > 38 for each in visitor.pictures() if each.width == 1024))
    scores = [likeness(each, "rgb", wanted) for each in sent[-6:]]
    assert scores[-1] > max(38, scores[0] + 5)


@pytest.mark.parametrize(("overhead", "rate", "seconds"), [(0.01, 1e7, 1 / 20), (0.002, 1e5, 1 / 20), (0.2, 1e7, 0.4)])
def test_the_pixel_budget_settles_on_the_frame_rate_or_on_twice_the_overhead(overhead, rate, seconds):
    learnt = renderer.PixelBudget(overhead)
    for _ in range(12):
        learnt.record(learnt.pixels, overhead + learnt.pixels / rate)
    assert overhead + learnt.pixels / rate == pytest.approx(seconds, rel=0.05)


def test_before_training_it_shows_the_cameras_with_their_photos_and_the_points(visit, project):
    viewer_scene = ViewerScene.of_project(project)
    visitor, view = visit(viewer_scene, None), project.views[3]

    def thumbnails():
        updates = [each["updates"] for each in visitor.got("SceneNodeUpdateMessage", name="/cameras/3")]
        return [each["_image_data"] for each in updates if "_image_data" in each]

    visitor.until(thumbnails)
    photo = np.array(Image.open(view.picture_path).convert("RGB"))
    assert psnr(np.array(Image.open(io.BytesIO(thumbnails()[0]))) / 255, photo / 255) > 22
    assert len(visitor.got("CameraFrustumMessage")) == 12
    assert visitor.got("PointCloudMessage")[0]["name"] == "/points"
    turn = Rotation.from_quat(np.roll(visitor.got("SetOrientationMessage", name="/cameras/3")[-1]["wxyz"], -1))
    np.testing.assert_allclose(turn.apply([0, 0, 1]), view.camera.forward, atol=1e-6)

    there = viewer_scene.viser_frame.to_viser(
        view.camera.position + np.outer([0, viewer_scene.distance], view.camera.forward)
    )
    visitor.set("Go to photo", view.name)
    visitor.until(lambda: np.allclose(visitor.placed()[:2], there))


def test_keyframes_become_a_path_that_can_be_opened_again(visit, viewer_scene, project):
    visitor = visit(viewer_scene, None)
    for index, camera in enumerate((CAMERAS[0], CAMERAS[0], CAMERAS[1])):
        visitor.stand_at(camera)
        visitor.set("Add keyframe")
        visitor.until(partial(visitor.got, "CameraFrustumMessage", name=f"/path/{index}"))
    visitor.set("Keyframe", "2")
    visitor.set("Remove keyframe")
    visitor.set("Seconds", 0.5)
    assert "paths/path-1.json" in visitor.notice("Save path")
    path = read_camera_path(project.root / "paths/path-1.json")
    assert (len(path.keyframes), len(path.frames), path.width, path.frames[0].fov) == (2, 15, 1280, pytest.approx(40))
    np.testing.assert_allclose([path.frames[0].pose, path.frames[-1].pose], [each.pose for each in CAMERAS], atol=1e-5)

    later = visit(viewer_scene, None)
    later.set("Open", "path-1.json")
    assert "paths/path-2.json" in later.notice("Save path")
    again = read_camera_path(project.root / "paths/path-2.json")
    np.testing.assert_allclose(again.frames[7].pose, path.frames[7].pose, atol=1e-9)


def test_the_crop_box_is_dragged_dimmed_and_saved(visit, viewer_scene, project):
    write_crop(project, Selection(OrientedBox.between(np.full(3, -2.0), np.full(3, 2.0))))
    visitor = visit(viewer_scene, MODEL)
    visitor.sharp_picture()
    whole = np.array(visitor.sharp_picture(lambda: visitor.stand_at(CAMERAS[0])).convert("L"), float)
    visitor.sharp_picture(lambda: visitor.set("Edit box"))
    visitor.drag("/crop/side-5", viewer_scene.viser_frame.to_viser(np.array([9, 9, 0.4])))
    visitor.until(lambda: read_crop(project).box.size[2] < 4)
    np.testing.assert_allclose(read_crop(project).box.corners()[[0, -1]], [(-2, -2, -2), (2, 2, 0.4)], atol=1e-9)

    shares = np.array(visitor.sharp_picture().convert("L")) / whole.clip(1)
    depth = MODEL.scene.surface(CAMERAS[0]).depth
    heights = CAMERAS[0].position[2] + depth * CAMERAS[0].directions(CAMERAS[0].pixel_centres())[..., 2]
    above, below = (np.median(shares[(depth > 0) & side]) for side in (heights > 0.4, heights < 0.4))
    assert (above, below) == pytest.approx((0.3, 1), abs=0.03)

    visitor.drag("/crop/centre", viewer_scene.viser_frame.to_viser(np.array([1, 2, 3])), (0.5**0.5, 0.5**0.5, 0, 0))
    visitor.until(lambda: read_crop(project).box.centre[0] > 0.5)
    np.testing.assert_allclose(np.ptp(read_crop(project).box.corners(), axis=0), (4, 2.4, 4))
    visitor.set("Crop exports", False)
    visitor.until(lambda: not read_crop(project))
    visitor.set("Crop exports", True)
    visitor.until(lambda: read_crop(project))
    np.testing.assert_allclose(read_crop(project).box.centre, (1, 2, 3))


@pytest.mark.parametrize(("name", "upright"), [("box.glb", (1, -3, 2)), ("box.ply", (1, 2, 3))])
def test_the_mesh_is_placed_in_the_scene(visit, viewer_scene, project, name, upright):
    visitor = visit(viewer_scene, None)
    assert "nvs export-mesh" in visitor.notice("Show", "Mesh")
    project.exports_folder.mkdir()
    trimesh.creation.box().export(project.exports_folder / name)

    def is_shown_at(place):
        """The file's point (1, 2, 3)."""
        sent = [visitor.got(f"{kind}Message", name="/mesh") for kind in ("Glb", "SetOrientation", "SetPosition")]
        sent[1].insert(0, {"wxyz": (1, 0, 0, 0)})  # which viser does not send
        if not all(sent):
            return False
        mesh, turn, shift = (each[-1] for each in sent)
        turned = Rotation.from_quat(np.roll(turn["wxyz"], -1)).apply(mesh["props"]["scale"] * np.array([1, 2, 3]))
        return np.allclose(viewer_scene.viser_frame.from_viser(turned + shift["position"]), place, atol=1e-5)

    visitor.set("Show", "Mesh")
    visitor.until(lambda: is_shown_at(upright))
    visitor.set("Source frame")
    visitor.until(lambda: is_shown_at((project.source_to_project @ (1, 2, 3, 1))[:3]))


def test_a_mesh_in_metres_is_placed_in_the_scenes_own_units(visit, viewer_scene, project):
    write_scale(project, Scale(0.05))
    box, kind = trimesh.creation.box(), MESH_FORMATS[".glb"]
    mesh = Mesh(box.vertices, box.faces, np.zeros((8, 3), np.uint8))
    project.exports_folder.mkdir()
    kind.write(project.exports_folder / "box.glb", to_file_frame(mesh, project, "upright", kind.upright, False))
    (project.exports_folder / "box.usdz").touch()
    write_splats(project.exports_folder / "splats.glb", random_splats(20), SplatMetadata(False, None))
    visitor = visit(viewer_scene, None)
    sent = visitor.answer(lambda: visitor.set("Show", "Mesh"), lambda: visitor.got("GlbMessage"))["props"]
    side = trimesh.load(io.BytesIO(sent["glb_data"]), "glb").extents[0]
    assert (side, side * sent["scale"] / viewer_scene.viser_frame.scale) == pytest.approx((0.05, 1))
    assert visitor.control("File")["options"] == ["box.glb"]


def test_nothing_is_written_outside_the_project_and_nonsense_is_survived(visit, viewer_scene, project, tmp_path):
    visitor, outside = visit(viewer_scene, MODEL), tmp_path / "outside"
    outside.mkdir()
    (project.root / "paths").symlink_to(outside)
    (project.root / "crop.json").symlink_to(outside / "crop.json")
    visitor.set("Add keyframe")
    assert "leads out of the project" in visitor.notice("Save path")
    assert "leads out of the project" in visitor.notice("Crop exports")
    visitor.drag("/crop/centre", [np.nan] * 3)  # each of its messages is refused
    visitor.set("Go to photo", "../../a.png")
    visitor.until(lambda: "no photo called ../../a.png" in visitor.notices()[-1])
    assert set(visitor.notices()[2:-1]) == {"The box cannot go there."}
    visitor.look((1, 1, 1), (0, 0, 0), float("nan"), (0, 0))
    visitor.set("Edit box", False)
    assert likeness(visitor.sharp_picture(lambda: visitor.stand_at(CAMERAS[1])), "rgb", CAMERAS[1]) > 38
    assert not list(outside.iterdir())
