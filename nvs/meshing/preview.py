"""This module compares a finished mesh with the photos, as PSNR and coverage, and as a preview image."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from nvs import progress
from nvs.formats.meshes.mesh import Mesh, vertex_normals
from nvs.geometry.camera import Camera
from nvs.geometry.units import display_unit
from nvs.geometry.view_selection import evenly_spaced
from nvs.meshing.options import MeshOptions
from nvs.meshing.outside_views import clay, draw_outside_views, unseen_sides
from nvs.meshing.parallel import map_views
from nvs.meshing.texturing.mesh_renderer import MeshRenderer
from nvs.meshing.texturing.source_images import (
    DEPTH_SIZE,
    PhotoSource,
    RenderedSource,
    SourceImage,
    model_within,
    photos_agree,
)
from nvs.models.base import Model, Viewpoint
from nvs.models.mesh_rasterizer import rasterize
from nvs.project.runs import Run
from nvs.project.scale import metres_per_unit
from nvs.rendering.depth import surface_depth
from nvs.resources import return_freed_memory

_MAX_SCORED_VIEWS = 12
_NUM_SHOWN_VIEWS = 3
_MAX_SHOWN_HEIGHT = 640  # in pixels


@dataclass(frozen=True, eq=False)
class MeshPreview:
    split: str  # what the mesh was compared with: "test" or "train" photos, or the "model" if the scene moves
    psnr: float | None  # the mean over photos, where the mesh covers them; None if there is no fair figure
    coverage: float  # the share of the photos' solid pixels, not sky, that it covers; with a crop, of those in that
    unseen_sides: tuple[str, ...]  # of those in `geometry.coverage.SIDES`
    image: np.ndarray  # uint8 [H, W, 3]: views from outside, then rows of a photo, any colors and the bare shape


class _Reference(NamedTuple):
    """This is a photo, and what the model says of its pixels [H, W]."""

    photo: SourceImage
    sky: np.ndarray
    within_crop: tuple[np.ndarray, np.ndarray] | None  # as `model_within` gives it
    is_shown: bool  # in the preview


class _Comparison(NamedTuple):
    psnr: float | None
    covered: float  # pixels, of the `solid` ones
    solid: float
    row: list[np.ndarray]  # its images [H, W, 3] for the preview, if it is shown


def preview_path(mesh_path: Path) -> Path:
    return mesh_path.with_name(f"{mesh_path.name}.preview.png")


def preview_mesh(mesh: Mesh, run: Run, model: Model, options: MeshOptions) -> MeshPreview:
    """The mesh is in the project frame. Photos of other moments or in other light give no fair PSNR.

    The sides of an object are those of its own frame.
    """
    return_freed_memory()
    views, moves = run.held_out_views or run.training_views, model.time_range is not None
    photos = RenderedSource(views, model) if moves else PhotoSource(views, run.corrections)
    chosen = evenly_spaced(len(photos.views), _MAX_SCORED_VIEWS)
    shown, crop, faint = chosen[:: -(-len(chosen) // _NUM_SHOWN_VIEWS)], options.crop, not run.project.has_alpha

    def reference(index: int, photo: SourceImage) -> _Reference:
        within_crop = model_within(crop, model, photo.camera, faint) if crop else None
        return _Reference(photo, _sky(model, photo.camera), within_crop, index in shown)

    references = map(reference, progress.track("Comparing with the photos", chosen), photos.iterate(chosen))
    compared = list(map_views(partial(_compare, mesh, MeshRenderer(mesh), options.colored), references))
    scores = [each.psnr for each in compared if each.psnr is not None]
    rows = [each.row for each in compared if each.row]
    coverage = sum(each.covered for each in compared) / max(sum(each.solid for each in compared), 1)
    split = "model" if moves else "test" if run.config.held_out else "train"
    psnr = float(np.mean(scores)) if scores and photos_agree(model, run.corrections) else None
    to_level = np.eye(4) if options.levelling is None else options.levelling
    cameras = [view.camera.at(to_level @ view.camera.pose) for view in run.training_views]
    vertices, (factor, unit) = (
        mesh.transformed(to_level).vertices,
        display_unit(mesh.extent, metres_per_unit(run.project)),
    )
    unseen, outside = (
        unseen_sides(vertices, mesh.faces, cameras),
        draw_outside_views(factor * vertices, mesh.faces, unit),
    )
    return MeshPreview(split, psnr, coverage, unseen, _contact_sheet(outside, rows))


def _compare(mesh: Mesh, renderer: MeshRenderer, colored: bool, reference: _Reference) -> _Comparison:
    source, camera, psnr, row = reference.photo, reference.photo.camera, None, []
    (color, alpha), photo = renderer.render(camera), _on_white(source.color, source.alpha)
    on_mesh, wanted = alpha >= 0.5, source.valid & ~reference.sky
    counted = on_mesh & source.valid
    if reference.within_crop is not None:
        (inside, depth), drawn = reference.within_crop, rasterize(mesh.vertices, mesh.faces, camera, barycentric=False)
        wanted = wanted & inside
        counted &= inside | (depth == 0) | (depth * drawn.inv_depth > 1)  # The rest is hidden in the photo.
    if colored and counted.any():
        errors = _on_white(color, np.maximum(alpha, source.alpha)) - photo  # What the mesh lacks counts as coverage.
        psnr = -10 * np.log10(max(sum(cv2.mean(errors**2, counted.view(np.uint8))) / 3, 1e-10))
    if reference.is_shown:
        fragments = rasterize(mesh.vertices, mesh.faces, camera)
        shape = clay(fragments.interpolate(vertex_normals(mesh.vertices, mesh.faces), mesh.faces), camera)
        bare = _on_white(shape[..., None].repeat(3, -1), fragments.face_ids >= 0)
        row = [photo, _on_white(color, alpha), bare] if colored else [photo, bare]
    return _Comparison(psnr, float(source.alpha[on_mesh & wanted].sum()), float(source.alpha[wanted].sum()), row)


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
