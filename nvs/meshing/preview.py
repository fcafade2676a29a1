"""How well a finished mesh matches the photos, as figures and as a picture."""

from dataclasses import dataclass

import cv2
import numpy as np

from nvs import progress
from nvs.formats.meshes.mesh import Mesh, Texture, vertex_normals
from nvs.geometry.view_selection import evenly_spaced
from nvs.meshing.texturing.rasterizer import Fragments, rasterize
from nvs.meshing.texturing.source_images import PhotoSource, RenderedSource, SourceImage

_MOST_VIEWS = 12
_SHOWN = 3
_SHOWN_SIDE = 640  # pixels


@dataclass(frozen=True, eq=False)
class MeshPreview:
    psnr: float | None  # the mean over photos, where the mesh covers them; None if it covers none
    coverage: float  # the share of the photos' solid pixels that it covers
    picture: np.ndarray  # uint8 [H, W, 3]: rows of a photo, the mesh in colour, and its bare shape


def preview_mesh(mesh: Mesh, photos: PhotoSource | RenderedSource) -> MeshPreview:
    """The mesh is in the project frame."""
    chosen = evenly_spaced(len(photos.views), _MOST_VIEWS)
    shown, normals = chosen[:: -(-len(chosen) // _SHOWN)], vertex_normals(mesh.vertices, mesh.faces)
    scores, rows, covered, solid = [], [], 0.0, 0.0
    for index in progress.track("Comparing with the photos", chosen):
        shot = photos.get(index)
        drawing = rasterize(mesh.vertices, mesh.faces, shot.camera)
        color, photo = _colour(mesh, drawing), _on_white(shot.color, shot.alpha)
        counted = (drawing.faces >= 0) & shot.kept
        if counted.any():
            scores.append(-10 * np.log10(max(np.mean((color[counted] - photo[counted]) ** 2), 1e-10)))
        covered, solid = covered + shot.alpha[counted].sum(), solid + shot.alpha[shot.kept].sum()
        if index in shown:
            shape = _shaded(drawing.blend(normals, mesh.faces), shot)
            rows.append([photo, *(_on_white(picture, drawing.faces >= 0) for picture in (color, shape))])
    return MeshPreview(float(np.mean(scores)) if scores else None, float(covered / max(solid, 1)), _sheet(rows))


def _colour(mesh: Mesh, drawing: Fragments) -> np.ndarray:
    if isinstance(mesh.colors, Texture):
        return drawing.textured(mesh.colors) / np.float32(255)
    return drawing.blend(mesh.colors / 255, mesh.faces)


def _on_white(color: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return 1 + (color.clip(0, 1) - 1) * alpha[..., None]


def _shaded(normals: np.ndarray, shot: SourceImage) -> np.ndarray:
    """Grey clay, lit from over the camera's left shoulder."""
    light = shot.camera.pose[:3, :3] @ (-0.4, 0.5, 0.77)
    return (0.15 + 0.7 * (normals @ light.astype(np.float32)).clip(0, 1))[..., None].repeat(3, -1)


def _sheet(rows: list[list[np.ndarray]]) -> np.ndarray:
    """All rows get the width of the first."""
    height, width = rows[0][0].shape[:2]
    width = 3 * max(1, round(width * min(1, _SHOWN_SIDE / max(height, width))))
    strips = [np.hstack(pictures) for pictures in rows]
    sizes = [(width, max(1, round(len(strip) * width / strip.shape[1]))) for strip in strips]
    fitted = [cv2.resize(strip, size, interpolation=cv2.INTER_AREA) for strip, size in zip(strips, sizes, strict=True)]
    return np.rint(255 * np.vstack(fitted)).astype(np.uint8)
