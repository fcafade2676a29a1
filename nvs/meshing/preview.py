"""This module compares a finished mesh with the photos, as PSNR and coverage, and as a preview image."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from nvs import progress
from nvs.formats.meshes.mesh import Mesh, vertex_normals
from nvs.geometry.camera import Camera
from nvs.geometry.selection import EVERYTHING, Selection
from nvs.geometry.units import display_unit
from nvs.geometry.view_selection import evenly_spaced
from nvs.meshing.outside_views import clay, draw_outside_views, unseen_sides
from nvs.meshing.texturing.mesh_renderer import MeshRenderer
from nvs.meshing.texturing.source_images import DEPTH_SIZE, PhotoSource, RenderedSource, model_within, photos_agree
from nvs.models.base import Model, Viewpoint
from nvs.models.mesh_rasterizer import rasterize
from nvs.project.runs import Run
from nvs.project.scale import metres_per_unit
from nvs.rendering.depth import surface_depth

_MAX_SCORED_VIEWS = 12
_NUM_SHOWN_VIEWS = 3
_MAX_SHOWN_HEIGHT = 640  # in pixels


@dataclass(frozen=True, eq=False)
class MeshPreview:
    split: str  # what the mesh was compared with: "test" or "train" photos, or the "model" if the scene moves
    psnr: float | None  # the mean over photos, where the mesh covers them; None if there is no fair figure
    coverage: float  # the share of the photos' solid pixels, not sky, that it covers; with a crop, of those in that
    unseen_sides: tuple[str, ...]  # of those in `geometry.coverage.SIDES`
    image: np.ndarray  # uint8 [H, W, 3]: views from outside, then rows of a photo, the mesh and its bare shape


def preview_path(mesh_path: Path) -> Path:
    return mesh_path.with_name(f"{mesh_path.name}.preview.png")


def preview_mesh(
    mesh: Mesh, run: Run, model: Model, crop: Selection = EVERYTHING, levelling: np.ndarray | None = None
) -> MeshPreview:
    """The mesh and `crop` are in the project frame. Photos of other moments or in other light give no fair PSNR.

    The sides are those of the frame that the rigid `levelling` [4, 4] leads to.
    """
    views, moves = run.held_out_views or run.training_views, model.time_range is not None
    photos = RenderedSource(views, model) if moves else PhotoSource(views, run.corrections)
    chosen = evenly_spaced(len(photos.views), _MAX_SCORED_VIEWS)
    shown, normals = chosen[:: -(-len(chosen) // _NUM_SHOWN_VIEWS)], vertex_normals(mesh.vertices, mesh.faces)
    renderer, scores, rows, covered, solid = MeshRenderer(mesh), [], [], 0.0, 0.0
    for index in progress.track("Comparing with the photos", chosen):
        source = photos.get(index)
        fragments = rasterize(mesh.vertices, mesh.faces, source.camera)
        (color, alpha), photo = renderer.render(source.camera), _on_white(source.color, source.alpha)
        on_mesh, wanted = alpha >= 0.5, source.valid & ~_sky(model, source.camera)
        counted = on_mesh & source.valid
        if crop:
            inside, depth = model_within(crop, model, source.camera, not run.project.has_alpha)
            wanted = wanted & inside
            counted &= inside | (depth == 0) | (depth * fragments.inv_depth > 1)  # The rest is hidden in the photo.
        if counted.any():
            drawn = _on_white(color, np.maximum(alpha, source.alpha))  # What the mesh lacks counts as coverage instead.
            scores.append(-10 * np.log10(max(np.mean((drawn[counted] - photo[counted]) ** 2), 1e-10)))
        covered, solid = covered + source.alpha[on_mesh & wanted].sum(), solid + source.alpha[wanted].sum()
        if index in shown:
            shape = clay(fragments.interpolate(normals, mesh.faces), source.camera)[..., None].repeat(3, -1)
            rows.append([photo, _on_white(color, alpha), _on_white(shape, fragments.face_ids >= 0)])
    split = "model" if moves else "test" if run.config.held_out else "train"
    psnr = float(np.mean(scores)) if scores and photos_agree(model) else None
    to_level = np.eye(4) if levelling is None else levelling
    cameras = [view.camera.at(to_level @ view.camera.pose) for view in run.training_views]
    vertices, (factor, unit) = (
        mesh.transformed(to_level).vertices,
        display_unit(mesh.extent, metres_per_unit(run.project)),
    )
    unseen, outside = (
        unseen_sides(vertices, mesh.faces, cameras),
        draw_outside_views(factor * vertices, mesh.faces, unit),
    )
    return MeshPreview(split, psnr, float(covered / max(solid, 1)), unseen, _contact_sheet(outside, rows))


def _sky(model: Model, camera: Camera) -> np.ndarray:
    """Return where [H, W] the model is opaque but has no depth."""
    rendering = model.render(Viewpoint(camera.fitted(DEPTH_SIZE)), geometry=True)
    sky = (rendering.alpha > 0.5) & (surface_depth(rendering, faint=True) == 0)
    return cv2.resize(sky.byte().cpu().numpy(), (camera.width, camera.height), interpolation=cv2.INTER_NEAREST) > 0


def _on_white(color: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return 1 + (color.clip(0, 1) - 1) * alpha[..., None]


def _contact_sheet(outside: np.ndarray, rows: list[list[np.ndarray]]) -> np.ndarray:
    """Put the rows of images below the outside views, on white. No row is enlarged, or is wider than those views."""
    parts, width = [outside], outside.shape[1]
    for strip in map(np.hstack, rows):
        scale = min(1, width / strip.shape[1], _MAX_SHOWN_HEIGHT / len(strip))
        size = max(1, round(scale * strip.shape[1])), max(1, round(scale * len(strip)))
        fitted = np.rint(255 * cv2.resize(strip, size, interpolation=cv2.INTER_AREA)).astype(np.uint8)
        parts.append(np.pad(fitted, ((0, 0), (0, width - size[0]), (0, 0)), constant_values=255))
    return np.vstack(parts)
