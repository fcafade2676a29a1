"""Writing a posed capture as a project, in the project's frame."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nvs import progress
from nvs.capture.panoramas import panorama_rays
from nvs.capture.placement import Up, leave_out_strays, place
from nvs.capture.report import overview_picture, report_text
from nvs.capture.shots import Capture, view_stems
from nvs.capture.sources import require_shots
from nvs.capture.triangulation import triangulate
from nvs.capture.undistort import view_names, write_views
from nvs.formats.colmap import ModelImage, SparseModel, write_model
from nvs.formats.files import replacing
from nvs.formats.names import natural_order
from nvs.formats.png import write_png
from nvs.geometry.lens import Lens
from nvs.geometry.poses import pose_to_opencv, transform_points, transform_poses
from nvs.project.layout import OVERVIEW, REPORT
from nvs.project.views import View
from nvs.project.writing import Draft

_FEW_POINTS = 200


def assemble(
    capture: Capture, source: Path, draft: Draft, max_size: int, up: Up | None, origin: dict[str, Any]
) -> None:
    """Write and publish the project. `origin` is what nvs.json is to say about the source."""
    leave_out_strays(capture)
    all_stems = iter(view_stems([name for shot in capture.shots for name in view_names(shot)]))
    stems = {shot.name: list(islice(all_stems, len(view_names(shot)))) for shot in capture.shots}
    with_masks = any(shot.masks or shot.inverted_masks for shot in capture.shots)  # nerfstudio wants all or none
    written = capture.work_through(
        "Writing pictures", lambda shot: write_views(shot, stems[shot.name], draft.folder, max_size, with_masks)
    )
    require_shots(capture, source)
    shots = [shot for shot, (own, _) in zip(capture.shots, written, strict=True) for _ in own]
    views = [view for own, _ in written for view in own]
    # A Blender scene's outlines give training a denser start than its features would, and its frame is settled.
    if capture.has_poses and capture.kind != "blender" and not len(capture.points):
        _find_points(capture, views)

    placement = place(capture, shots, np.stack([view.camera.pose for view in views]), up)
    to_project = placement.to_project
    views = [replace(view, camera=view.camera.at(transform_poses(to_project, view.camera.pose))) for view in views]
    points = transform_points(to_project, capture.points)
    if capture.estimated is not None:
        by_name = {
            each.name: replace(each, pose=transform_poses(to_project, each.pose)) for each in capture.estimated.images
        }
        images = [_observations(by_name[shot.name], view, points) for shot, view in zip(shots, views, strict=True)]
        write_model(draft.folder / "colmap", SparseModel(images, points, capture.colours, capture.estimated.errors))

    capture.left_out = {name: capture.left_out[name] for name in sorted(capture.left_out, key=natural_order)}
    with replacing(draft.folder / REPORT) as temporary:
        temporary.write_text(report_text(len(capture.shots), capture.left_out), encoding="utf-8")
    cameras, unit = [view.camera for view in views], "m" if placement.gps_origin else "units"
    write_png(draft.folder / OVERVIEW, overview_picture(cameras, points, capture.colours, unit))
    manifest = {
        "source": origin,
        "left_out": capture.left_out,
        # Photos have no frame of their own: the one that COLMAP happened to choose means nothing.
        "source_to_project": (np.eye(4) if capture.needs_poses else to_project).tolist(),
        "gps_origin": placement.gps_origin,
        "has_alpha": any(has_alpha for _, has_alpha in written),
        "has_poses": capture.has_poses,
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


def _observations(image: ModelImage, view: View, points: np.ndarray) -> ModelImage:
    """The image's observations, carried over to a view that was made from it."""
    camera = view.camera
    pinhole = Lens("PINHOLE", camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy)
    if image.lens.is_panorama:
        pixels, depths = camera.project(
            camera.position + panorama_rays(image.lens, image.pixels) @ image.pose[:3, :3].T
        )
    else:  # each keeps its offset from its point's projection
        local = transform_points(pose_to_opencv(camera.pose), points[image.point_indices])
        plane, depths = local[:, :2] / local[:, 2:], local[:, 2]
        pixels = pinhole.pixels(plane + (image.pixels - image.lens.pixels(plane)) / (image.lens.fx, image.lens.fy))
    inside = (depths > 0) & np.all((pixels >= 0) & (pixels < (camera.width, camera.height)), axis=1)
    return ModelImage(view.name, pinhole, camera.pose, pixels[inside], image.point_indices[inside])
