"""This module compares a finished mesh with the photos, as PSNR and coverage, and as a preview image."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from nvs import progress
from nvs.formats.meshes.mesh import Mesh, Texture, vertex_normals
from nvs.geometry.view_selection import evenly_spaced
from nvs.meshing.texturing.rasterizer import Fragments, rasterize
from nvs.meshing.texturing.source_images import PhotoSource, RenderedSource, SourceImage, photos_agree
from nvs.models.base import Model
from nvs.project.runs import Run

_MAX_SCORED_VIEWS = 12
_NUM_SHOWN_VIEWS = 3
_MAX_SHOWN_SIZE = 640  # in pixels


@dataclass(frozen=True, eq=False)
class MeshPreview:
    split: str  # what the mesh was compared with: "test" or "train" photos, or the "model" if the scene moves
    psnr: float | None  # the mean over photos, where the mesh covers them; None if there is no fair figure
    coverage: float  # the share of the photos' solid pixels that it covers
    image: np.ndarray  # uint8 [H, W, 3]: rows of a photo, the mesh in color, and its bare shape


def preview_path(mesh_path: Path) -> Path:
    return mesh_path.with_name(f"{mesh_path.name}.preview.png")


def preview_mesh(mesh: Mesh, run: Run, model: Model) -> MeshPreview:
    """The mesh is in the project frame. Photos of other moments or in other light give no fair PSNR."""
    views, moves = run.held_out_views or run.training_views, model.time_range is not None
    photos = RenderedSource(views, model) if moves else PhotoSource(views, run.corrections)
    chosen = evenly_spaced(len(photos.views), _MAX_SCORED_VIEWS)
    shown, normals = chosen[:: -(-len(chosen) // _NUM_SHOWN_VIEWS)], vertex_normals(mesh.vertices, mesh.faces)
    scores, rows, covered, solid = [], [], 0.0, 0.0
    for index in progress.track("Comparing with the photos", chosen):
        source = photos.get(index)
        fragments = rasterize(mesh.vertices, mesh.faces, source.camera)
        color, photo = _mesh_color(mesh, fragments), _on_white(source.color, source.alpha)
        counted = (fragments.face_ids >= 0) & source.valid
        if counted.any():
            scores.append(-10 * np.log10(max(np.mean((color[counted] - photo[counted]) ** 2), 1e-10)))
        covered, solid = covered + source.alpha[counted].sum(), solid + source.alpha[source.valid].sum()
        if index in shown:
            shape = _shaded(fragments.interpolate(normals, mesh.faces), source)
            rows.append([photo, *(_on_white(each, fragments.face_ids >= 0) for each in (color, shape))])
    split = "model" if moves else "test" if run.config.held_out else "train"
    psnr = float(np.mean(scores)) if scores and photos_agree(model) else None
    return MeshPreview(split, psnr, float(covered / max(solid, 1)), _contact_sheet(rows))


def _mesh_color(mesh: Mesh, fragments: Fragments) -> np.ndarray:
    if isinstance(mesh.colors, Texture):
        return fragments.sample_texture(mesh.colors) / np.float32(255)
    return fragments.interpolate(mesh.colors / 255, mesh.faces)


def _on_white(color: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return 1 + (color.clip(0, 1) - 1) * alpha[..., None]


def _shaded(normals: np.ndarray, source: SourceImage) -> np.ndarray:
    """Shade the normals as gray clay, lit from over the camera's left shoulder."""
    light = source.camera.pose[:3, :3] @ (-0.4, 0.5, 0.77)
    return (0.15 + 0.7 * (normals @ light.astype(np.float32)).clip(0, 1))[..., None].repeat(3, -1)


def _contact_sheet(rows: list[list[np.ndarray]]) -> np.ndarray:
    """All rows get the width of the first."""
    height, width = rows[0][0].shape[:2]
    width = 3 * max(1, round(width * min(1, _MAX_SHOWN_SIZE / max(height, width))))
    strips = [np.hstack(images) for images in rows]
    sizes = [(width, max(1, round(len(strip) * width / strip.shape[1]))) for strip in strips]
    fitted = [cv2.resize(strip, size, interpolation=cv2.INTER_AREA) for strip, size in zip(strips, sizes, strict=True)]
    return np.rint(255 * np.vstack(fitted)).astype(np.uint8)
