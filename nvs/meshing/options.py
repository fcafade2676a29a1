"""This module holds the options of mesh export, and checks their ranges."""

from dataclasses import dataclass, replace

import numpy as np

from nvs.arguments import MAX_COUNT, check_choice, check_count, check_number
from nvs.errors import NvsError
from nvs.geometry.scene_object import SceneObject
from nvs.geometry.selection import EVERYTHING, Selection

METHODS = ("tsdf", "marching-cubes")
MIN_RESOLUTION, MAX_RESOLUTION = 32, 4096
MIN_TEXTURE_SIZE, MAX_TEXTURE_SIZE = 256, 8192
DEFAULT_TEXTURED_FACES = 200_000
DEFAULT_UNTEXTURED_FACES = 1_000_000  # Without a texture, the vertices must carry the detail.
DEFAULT_OBJECT_FACES = 40_000  # These leave room for a texture in a small file.

_MIN_FACES = 100
_MAX_LEVEL = 1e30  # Fields are evaluated in float32.


@dataclass(frozen=True)
class MeshOptions:
    """`nvs.export_mesh` describes these. Where one is None, meshing chooses it to suit the model and the photos."""

    resolution: int | None = None
    crop: Selection = EVERYTHING
    faces: int | None = None  # the most that the mesh may have; None decimates only slivers
    watertight: bool = False
    method: str | None = None
    level: float | None = None
    textured: bool = False
    texture_size: int | None = None
    stereo: bool = True
    fill: bool = True  # whether stereo flattens planes and bridges gaps, or gives only what it has measured
    colored: bool = True  # If not, the mesh is white.
    object: SceneObject | None = None  # the one thing to mesh; set it with `of_object`

    def __post_init__(self) -> None:
        if self.resolution is not None:
            check_count("--resolution", self.resolution, MIN_RESOLUTION, MAX_RESOLUTION)
        if self.method is not None:
            check_choice("--method", self.method, METHODS)
        if self.level is not None:
            check_number("--level", self.level, -_MAX_LEVEL, _MAX_LEVEL)
        if self.faces is not None:
            check_count("--faces", self.faces, _MIN_FACES, MAX_COUNT)
        if self.texture_size is not None:
            check_count("--texture-size", self.texture_size, MIN_TEXTURE_SIZE, MAX_TEXTURE_SIZE)
            if not self.textured:
                raise NvsError("--texture-size needs a texture, which --no-texture and .ply files lack. Leave it out.")

    @property
    def levelling(self) -> np.ndarray | None:
        """The rigid matrix [4, 4] from the project frame to the object's own, if an object is meshed."""
        return None if self.object is None else self.object.to_frame

    def of_object(self, found: SceneObject) -> "MeshOptions":
        """Return the options for meshing that object alone. What `crop` erases stays erased."""
        return replace(self, crop=replace(self.crop, box=found.bound, volume=found), object=found)
