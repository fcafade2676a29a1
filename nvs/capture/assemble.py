"""Writing a posed capture as a project, in the project's frame."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nvs import progress
from nvs.capture.shots import Capture, view_stems
from nvs.capture.sources import require_shots
from nvs.capture.triangulation import triangulate
from nvs.capture.undistort import write_view
from nvs.formats.colmap import ModelImage, SparseModel, write_model
from nvs.geometry.lens import Lens
from nvs.geometry.poses import pose_to_opencv, transform_points
from nvs.geometry.upright import upright_transform
from nvs.project.views import View
from nvs.project.writing import Draft

_FEW_POINTS = 200


def assemble(capture: Capture, source: Path, draft: Draft, max_size: int, origin: dict[str, Any]) -> None:
    """Write and publish the project. `origin` is what nvs.json is to say about the source."""
    stems = view_stems([shot.name for shot in capture.shots])
    with_masks = any(shot.masks or shot.inverted_masks for shot in capture.shots)  # nerfstudio wants all or none
    written = capture.work_through(
        "Writing pictures", lambda shot: write_view(shot, stems[shot.name], draft.folder, max_size, with_masks)
    )
    require_shots(capture, source)
    views = [view for view, _ in written]
    # A Blender scene's outlines give training a denser start than its features would, and its frame is settled.
    if capture.kind != "blender" and not len(capture.points):
        _find_points(capture, views)

    to_project = np.eye(4)
    if capture.kind != "blender":
        pitches = np.array([shot.info.pitch for shot in capture.shots], np.float64)
        to_project = upright_transform(np.stack([view.camera.pose for view in views]), capture.points, pitches)
    views = [replace(view, camera=view.camera.at(to_project @ view.camera.pose)) for view in views]
    points = transform_points(to_project, capture.points)

    if capture.estimated is not None:
        by_name = {image.name: image for image in capture.estimated.images}
        images = [
            _undistorted(by_name[shot.name], view, points) for shot, view in zip(capture.shots, views, strict=True)
        ]
        write_model(draft.folder / "colmap", SparseModel(images, points, capture.colours, capture.estimated.errors))
    manifest = {
        "source": origin,
        "left_out": dict(sorted(capture.left_out.items())),
        # Photos have no frame of their own: the one that COLMAP happened to choose means nothing.
        "source_to_project": (np.eye(4) if capture.kind == "photos" else to_project).tolist(),
        "has_alpha": any(has_alpha for _, has_alpha in written),
    }
    draft.publish(views, points, capture.colours, manifest)


def _find_points(capture: Capture, views: list[View]) -> None:
    found = triangulate(views)
    capture.points, capture.colours = found.positions, found.colours
    capture.reprojection_error = float(found.errors.mean()) if len(found.errors) else None
    if len(found.positions) < _FEW_POINTS:
        progress.note(
            "Few points or none could be triangulated; training can start without them. "
            "If the pictures are sharp, textured and overlap, check that the poses belong to them."
        )


def _undistorted(image: ModelImage, view: View, points: np.ndarray) -> ModelImage:
    """The image's observations, carried over to the view: each keeps its offset from its point's projection."""
    camera = view.camera
    pinhole = Lens("PINHOLE", camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy)
    local = transform_points(pose_to_opencv(camera.pose), points[image.point_indices])
    plane = local[:, :2] / local[:, 2:]
    pixels = pinhole.pixels(plane + (image.pixels - image.lens.pixels(plane)) / (image.lens.fx, image.lens.fy))
    inside = np.all((pixels >= 0) & (pixels < (camera.width, camera.height)), axis=1)
    return ModelImage(view.name, pinhole, camera.pose, pixels[inside], image.point_indices[inside])
