"""The method `lumigraph` is unstructured lumigraph rendering (Buehler et al. 2001): the photos, blended over a mesh.

The mesh, or proxy, is rasterized on the CPU. It gives each pixel's point, and tells which photos see that point. Meshes
have gaps and leave out the far background, so coarse depth maps stand in there.
"""

import copy
from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.geometry.selection import EVERYTHING, Selection
from nvs.models.base import Model, Rendering, Viewpoint
from nvs.models.image_based.blending import Blending
from nvs.models.image_based.depth_maps import CoarseDepth, filled_inv_depth
from nvs.models.image_based.photos import SourcePhotoMethod, SourcePhotos, sample
from nvs.models.image_based.rig import SceneExtent, selected_pixels, surface_maps
from nvs.models.mesh_rasterizer import rasterize
from nvs.models.method import NoOpTrainer, TrainingSet, Traits
from nvs.models.settings import setting

_SHADOW_MAP_SIDE = 512  # pixels, on the long side
_SHADOW_MARGIN = 0.004  # of that side: about how far a mesh's outline may miss the true one
_SHADOW_BIAS = 0.05  # A point is hidden from a photo if the mesh is nearer by this share.


class LumigraphModel(Model):
    def __init__(
        self, photos: SourcePhotos, vertices: np.ndarray, faces: np.ndarray, coarse: CoarseDepth, blending: Blending
    ) -> None:
        """The mesh has float64 `vertices` [V, 3] in the project frame, and int32 `faces` [F, 3]."""
        self.photos, self.vertices, self.faces, self.coarse, self.blending = photos, vertices, faces, coarse, blending
        self._selection, self._selected_faces = EVERYTHING, faces
        self._shadow_maps: dict[int, Tensor] = {}  # by photo, each made when it is first needed

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], blending: Blending) -> "LumigraphModel":
        vertices, faces = tensors["vertices"].double().cpu().numpy(), tensors["faces"].int().cpu().numpy()
        if vertices.shape[1:] != (3,) or faces.shape[1:] != (3,) or not np.isfinite(vertices).all():
            raise ValueError("the mesh must be finite vertices [V, 3] and faces [F, 3]")
        if ((faces < 0) | (faces >= len(vertices))).any():
            raise ValueError("a face names a vertex that is not there")
        return cls(SourcePhotos.from_tensors(tensors), vertices, faces, CoarseDepth.from_tensors(tensors), blending)

    @property
    def device(self) -> torch.device:
        return self.photos.images[0].device

    def tensors(self) -> dict[str, Tensor]:
        mesh = {"vertices": torch.from_numpy(self.vertices), "faces": torch.from_numpy(self.faces)}
        return self.photos.tensors() | self.coarse.tensors() | mesh

    def _restricted_to(self, selection: Selection) -> "LumigraphModel":
        """The whole mesh still hides points from the photos, since those show all of it."""
        restricted = copy.copy(self)
        restricted._selection = selection
        restricted._selected_faces = self.faces[selection.contains(self.vertices)[self.faces].all(1)]
        return restricted

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        camera = viewpoint.camera
        on_mesh, inv_depth = self._inv_depth(camera)
        shown = None
        if self._selection:
            keeps_gap = (on_mesh == 0) & selected_pixels(self._selection, camera, inv_depth)
            on_mesh = self._on_device(
                rasterize(self.vertices, self._selected_faces, camera, barycentric=False).inv_depth
            )
            shown, inv_depth = keeps_gap | (on_mesh > 0), torch.where(on_mesh > 0, on_mesh, inv_depth)
        rgba, holes = self.blending.render(self.photos, camera, inv_depth, self._is_hidden)
        rgba = rgba if shown is None else rgba * shown
        return self.photos.rig.to_rendering(viewpoint, rgba, holes, surface_maps(on_mesh, rgba) if geometry else None)

    def _inv_depth(self, camera: Camera) -> tuple[Tensor, Tensor]:
        """Return the whole mesh's inverse depth [H, W], and the same with the farther of two guesses in each gap."""
        on_mesh = self._on_device(rasterize(self.vertices, self.faces, camera, barycentric=False).inv_depth)
        depth = self.photos.rig.typical_depth
        in_gaps = filled_inv_depth(self.coarse.inv_depth(camera), depth)
        if len(self.faces):  # Stereo may have found no surface at all.
            in_gaps = torch.minimum(in_gaps, filled_inv_depth(on_mesh, depth))
        return on_mesh, torch.where(on_mesh > 0, on_mesh, in_gaps)

    def _is_hidden(self, index: int, coords: Tensor, inv_depth: Tensor) -> Tensor:
        """This is shadow mapping (Williams 1978). Occluders are widened, or their outlines would print on the rest."""
        if index not in self._shadow_maps:
            camera = self.photos.rig.cameras[index].fitted(_SHADOW_MAP_SIDE)
            window = np.ones((2 * round(_SHADOW_MARGIN * max(camera.width, camera.height)) + 1,) * 2, np.uint8)
            nearest = cv2.dilate(rasterize(self.vertices, self.faces, camera, barycentric=False).inv_depth, window)
            self._shadow_maps[index] = self._on_device(nearest)
        return sample(self._shadow_maps[index][None], coords, "nearest")[0] > (1 + _SHADOW_BIAS) * inv_depth

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)


@dataclass(frozen=True)
class Lumigraph(SourcePhotoMethod):
    name: ClassVar[str] = "lumigraph"
    purpose: ClassVar[str] = "no training: the photos, blended over a mesh (Buehler et al. 2001)"
    traits: ClassVar[Traits] = Traits(takes_steps=False)

    use_export: bool = setting(True, None, "Whether a mesh in exports/ is used, if one fits. Else stereo makes one.")
    photos_per_pixel: int = setting(Blending.count, "[1, 16]", "The most photos that are blended at a pixel.")
    resolution_weight: float = setting(
        Blending.resolution_weight, "[0, 10]", "The penalty, in radians, for a photo twice as far away as the view."
    )

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> NoOpTrainer:
        assert data.mesher is not None
        extent = SceneExtent.estimate(data, seed)
        kept = self.kept_photos(extent.rig)
        mesh = data.mesher.exported(data.photos.views) if self.use_export else None
        coarse = CoarseDepth.estimate(data, extent, kept)
        if mesh is None:
            views = [data.photos.views[index] for index in kept]
            mesh = data.mesher.reconstructed(coarse.model, views, data.points)
        photos = SourcePhotos.read(data.photos, extent.rig, kept)
        return _finished(LumigraphModel(photos, *mesh, coarse, self._blending))

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> NoOpTrainer:
        return _finished(self.load(state))

    def load(self, tensors: dict[str, Tensor]) -> LumigraphModel:
        return LumigraphModel.from_tensors(tensors, self._blending)

    @property
    def _blending(self) -> Blending:
        return Blending(self.photos_per_pixel, self.resolution_weight)


def _finished(model: LumigraphModel) -> NoOpTrainer:
    return NoOpTrainer(model, {"photos": len(model.photos.images), "faces": len(model.faces)})
