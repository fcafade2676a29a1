"""The last stage undistorts the shots, checks imported cameras, aligns the scene and publishes the project."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nvs import progress
from nvs.capture.alignment import Up, align, find_gps_origin, has_map_coordinates, leave_out_distant
from nvs.capture.features import Features, find_all_features
from nvs.capture.images.depth import write_depth_maps
from nvs.capture.images.panoramas import panorama_rays
from nvs.capture.images.undistort import stems_by_shot, write_views
from nvs.capture.report import draw_overview, report_text
from nvs.capture.shortcomings import find_blurred
from nvs.capture.shots import Capture, Shot
from nvs.capture.triangulation import triangulate, views_to_triangulate
from nvs.capture.velocities import as_frame, measure_velocity
from nvs.capture.verification.verifier import Verifier
from nvs.formats.cameras.colmap import ModelImage, SparseModel, write_model
from nvs.formats.files import atomic_write
from nvs.formats.images.png import write_png
from nvs.formats.names import natural_order
from nvs.geometry.coverage import measure_coverage
from nvs.geometry.lens import Lens
from nvs.geometry.poses import pose_to_opencv, rigid, transform_points, transform_poses
from nvs.project.draft import Draft
from nvs.project.layout import OVERVIEW, REPORT
from nvs.project.views import View

_FEW_POINTS = 200
_MAX_CORRECTIONS = 3  # a new focal length changes the undistortion, and so the features that it was fitted to
_MISPLACED = "its camera contradicts its matches with other pictures; correct its pose, or have all poses estimated"


class _Written(NamedTuple):
    shots: list[Shot]  # one for each view, so a panorama is repeated
    views: list[View]
    has_alpha: bool


def assemble(
    capture: Capture, source: Path, draft: Draft, max_size: int, up: Up | None, record: dict, *, store_gps: bool
) -> None:
    """Write and publish the project. `record` is what nvs.json is to say about the source."""
    leave_out_distant(capture)
    is_imported = capture.has_poses and capture.estimated is None
    shots, views, has_alpha = (_write_verified if is_imported else _write)(capture, source, draft, max_size)
    views = write_depth_maps(capture, shots, views, draft.folder)

    alignment = align(capture, shots, np.stack([view.camera.pose for view in views]), up)
    to_project = alignment.to_project
    views = [replace(view, camera=view.camera.at(transform_poses(to_project, view.camera.pose))) for view in views]
    points = transform_points(to_project, capture.points)
    if capture.estimated is not None:
        by_name = {
            each.name: replace(each, pose=transform_poses(to_project, each.pose)) for each in capture.estimated.images
        }
        views = [
            as_frame(view, measure_velocity(shot, by_name[shot.name], points), capture.readout, points)
            for shot, view in zip(shots, views, strict=True)
        ]
        images = [_observations(by_name[shot.name], view, points) for shot, view in zip(shots, views, strict=True)]
        write_model(draft.folder / "colmap", SparseModel(images, points, capture.colors, capture.estimated.errors))

    capture.coverage = measure_coverage(np.stack([view.camera.pose for view in views]))
    capture.blurred = find_blurred(shots, views)
    capture.left_out = {name: capture.left_out[name] for name in sorted(capture.left_out, key=natural_order)}
    with atomic_write(draft.folder / REPORT) as temporary:
        temporary.write_text(report_text(capture), encoding="utf-8")
    cameras, unit = [view.camera for view in views], "m" if alignment.in_metres or capture.in_metres else "units"
    write_png(draft.folder / OVERVIEW, draw_overview(cameras, points, capture.colors, unit))
    manifest = {
        "source": record,
        "left_out": capture.left_out,
        # Photos have no frame of their own: the one that COLMAP happened to choose means nothing.
        "source_to_project": (np.eye(4) if capture.needs_poses else to_project).tolist(),
        "in_metres": alignment.in_metres,
        "source_in_metres": capture.in_metres,
        "gps_origin": find_gps_origin(capture.shots, views) if store_gps and alignment.in_metres else None,
        "has_alpha": has_alpha,
        "has_poses": capture.has_poses,
    }
    if capture.readout.any():
        manifest["readout"] = capture.readout.tolist()
    if has_map_coordinates(capture):
        manifest["omits_offset"] = not store_gps
    if manifest.get("omits_offset"):
        progress.note(
            "The source's coordinates seem to tell where on Earth it is, so their offset is not stored. "
            "For exports with --frame source, add it with --gps."
        )
        manifest["source_to_project"] = rigid(to_project[:3, :3], np.zeros(3)).tolist()
    draft.publish(views, points, capture.colors, manifest)


def _write(capture: Capture, source: Path, draft: Draft, max_size: int) -> _Written:
    stems = stems_by_shot(capture.shots)
    with_masks = any(shot.masks or shot.inverted_masks for shot in capture.shots)  # nerfstudio needs all or none.
    for folder in "images", "masks":
        shutil.rmtree(draft.folder / folder, ignore_errors=True)
    results = capture.map_shots(
        "Writing pictures", lambda shot: write_views(shot, stems[shot.name], draft.folder, max_size, with_masks)
    )
    capture.require_shots(source)
    shots = [shot for shot, (own, _) in zip(capture.shots, results, strict=True) for _ in own]
    return _Written(shots, [view for own, _ in results for view in own], any(alpha for _, alpha in results))


def _write_verified(capture: Capture, source: Path, draft: Draft, max_size: int) -> _Written:
    """Write a posed source's views, and repeat that for as long as checking them changes its cameras or points."""
    corrections = 0
    # A Blender scene's silhouettes initialize training better than features would, and its frame is fixed.
    wants_points = capture.kind != "blender"
    while True:
        shots, views, _ = written = _write(capture, source, draft, max_size)
        chosen = views_to_triangulate(views) if wants_points and not len(capture.points) else None
        features = find_all_features(views, set(chosen or ()))
        verifier = Verifier(capture, shots, views, features)
        if corrections < _MAX_CORRECTIONS and (correction := verifier.correction()):
            progress.note(f"Corrected the source's cameras, which contradicted its pictures: {correction}.")
            capture.shots, corrections = [correction.applied(shot) for shot in capture.shots], corrections + 1
            continue
        verdict = verifier.verdict()
        if not verdict.points_fit:
            progress.note("The source's points are not where its cameras see the scene, so they are not used.")
            capture.discard_points()
        capture.leave_out_shots(dict.fromkeys(verdict.misplaced, _MISPLACED))
        if verdict.points_fit and not verdict.misplaced:
            break
    if chosen is not None:
        _find_points(capture, [views[index] for index in chosen], [features[index] for index in chosen])
    capture.stats = verdict.stats
    return written


def _find_points(capture: Capture, views: list[View], features: list[Features]) -> None:
    found = triangulate(views, features)
    capture.points, capture.colors = found.positions, found.colors
    capture.reprojection_error = float(found.errors.mean()) if len(found.errors) else None
    if len(found.positions) < _FEW_POINTS:
        progress.note("Few points or none could be triangulated; training can start without them.")


def _observations(image: ModelImage, view: View, points: np.ndarray) -> ModelImage:
    """Carry the image's observations over to a view that was made from it."""
    camera = view.camera
    pinhole = Lens("PINHOLE", camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy)
    if image.lens.is_panorama:
        rays = panorama_rays(image.lens, image.pixels) @ image.pose[:3, :3].T
        pixels, depths = camera.project(camera.position + rays)
    else:  # Each observation keeps its reprojection residual.
        local = transform_points(pose_to_opencv(camera.pose), points[image.point_indices])
        plane, depths = local[:, :2] / local[:, 2:], local[:, 2]
        pixels = pinhole.pixels(plane + (image.pixels - image.lens.pixels(plane)) / (image.lens.fx, image.lens.fy))
    inside = (depths > 0) & np.all((pixels >= 0) & (pixels < (camera.width, camera.height)), axis=1)
    return ModelImage(view.name, pinhole, camera.pose, pixels[inside], image.point_indices[inside])
