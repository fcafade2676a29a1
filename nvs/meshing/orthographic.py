"""This module draws a reconstructed surface orthographically, as a surface model (DSM) or a true orthophoto.

Each pixel of a map shows the highest point of the surface at its center. The orthophoto colors those points as a
texture's texels are colored, from the photos in which they are not hidden. So roofs stand over their walls.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.geotiff import RasterGrid
from nvs.formats.meshes.mesh import face_area_vectors, vertex_normals
from nvs.geometry.camera import Camera
from nvs.geometry.coverage import SIDES
from nvs.geometry.selection import Selection
from nvs.meshing.pipeline import Reconstruction
from nvs.meshing.texturing.baking import ColorBaker, sharpened
from nvs.models.mesh_rasterizer import Fragments, rasterize
from nvs.project.map_frames import MapFrame
from nvs.resources import free_host_memory

MAX_PIXELS = 250_000_000

_BYTES_PER_PIXEL = 120  # at the peak, while an orthophoto is colored
_MAX_MEASURED_EDGE = 8.0  # in voxels; a longer one belongs to a patch that was laid over a hole
_MAX_GAP = 12.0  # in voxels: the widest that `close_gaps` closes
_DEPTH_RANGE = 0.01  # of the inverse depths that stand for heights
_PATCH_PIXELS, _MAX_PATCHES = 4, 2_000_000  # Photos are chosen for squares of this many of their pixels across.


@dataclass(frozen=True, eq=False)
class SurfaceMap:
    grid: RasterGrid
    fragments: Fragments  # of `faces`
    faces: np.ndarray  # int32 [F, 3]: those of the surface that the map can show
    vertex_heights: np.ndarray  # [V]
    pixel_size: float  # in the project's units

    @property
    def valid(self) -> np.ndarray:
        """This is bool [H, W]: whether a pixel shows the surface."""
        return self.fragments.face_ids >= 0

    def heights(self) -> np.ndarray:
        """Return float32 [H, W]."""
        return self.fragments.interpolate(self.vertex_heights[:, None], self.faces)[..., 0]

    def colors(self, baker: ColorBaker) -> np.ndarray:
        """Return uint8 [H, W, 3]. The `baker` holds the whole surface, since any of it may hide a point in a photo."""
        valid, density = self.valid, baker.footprint / self.pixel_size
        side = int(np.ceil(max(_PATCH_PIXELS * density, (valid.sum() / _MAX_PATCHES) ** 0.5)))
        pixels, starts = _in_squares(valid, side)

        def at_pixels(values: np.ndarray) -> np.ndarray:
            return self.fragments.interpolate(values, self.faces).reshape(-1, 3)[pixels]

        normals = np.add.reduceat(at_pixels(vertex_normals(baker.vertices, baker.faces)), starts[:-1])
        image = np.zeros((*valid.shape, 3), np.uint8)
        points = at_pixels(baker.vertices - baker.vertices[0])
        image.reshape(-1, 3)[pixels] = baker.bake(points, starts, normals, density, side)
        # Sharpening against the black outside would leave a bright rim.
        inner = cv2.erode(valid.view(np.uint8), np.ones((3, 3), np.uint8), iterations=2 * int(np.ceil(density)))
        return cv2.copyTo(sharpened(image, density), inner, image)


def side_axes(side: str) -> np.ndarray:
    """Return, as rows [3, 3], the directions right, up and towards the viewer of a map of one of the `SIDES`."""
    outward = np.array(SIDES[side], float)
    up = np.eye(3)[1 if outward[2] else 2]
    return np.stack([np.cross(up, outward), up, outward])


def check_map_size(extent: np.ndarray, pixel_size: float) -> None:
    """Refuse a map whose sides [2] would have too many pixels of that size."""
    if pixel_size < (least := _least_pixel_size(extent)):
        raise NvsError(
            f"--pixel-size {pixel_size:g} is too fine: a map has at most {MAX_PIXELS:,} pixels, and must fit in the "
            f"free memory. Give at least {_rounded_up(least):g}, or crop with --bounds."
        )


def map_surface(
    surface: Reconstruction, frame: MapFrame, pixel_size: float | None, footprint: float, *, fill: bool
) -> SurfaceMap:
    """Rasterize the surface in the map's coordinates. By default a pixel is as large as the photos' `footprint`.

    The grid's corners are multiples of `pixel_size`, so that maps of one place line up pixel for pixel.
    Without `fill`, the patches that meshing lays over holes are left out.
    """
    vertices, faces = surface.vertices, surface.faces
    faces = faces[face_area_vectors(vertices, faces) @ frame.jacobian[2] > 0]  # So a room's plan shows its floor.
    if not fill:
        edges = [np.linalg.norm(vertices[faces[:, k]] - vertices[faces[:, k - 1]], axis=1) for k in range(3)]
        faces = faces[np.max(edges, axis=0) < _MAX_MEASURED_EDGE * surface.voxel_size]
    if not len(faces):
        raise NvsError("No surface faces that side. Choose another --side.")
    positions = frame.convert(vertices)
    shown = positions[np.bincount(faces.ravel(), minlength=len(positions)) > 0, :2]
    low, high = shown.min(0), shown.max(0)
    if pixel_size is None:
        pixel_size = _rounded_up(footprint * frame.scale)
        if pixel_size < (least := _least_pixel_size(high - low)):
            pixel_size = _rounded_up(least)
            progress.note("The map has less detail than the photos, to fit in memory. Crop it for more.")
    check_map_size(high - low, pixel_size)
    low, high = np.floor(low / pixel_size), np.floor(high / pixel_size) + 1
    width, height = (high - low).astype(int).tolist()
    grid = RasterGrid(float(low[0] * pixel_size), float(high[1] * pixel_size), pixel_size, width, height)
    fragments = _rasterize(positions, faces, grid)
    if (fragments.face_ids < 0).all():
        raise NvsError(f"No pixel of {pixel_size:g} has its centre on the surface. Give a smaller --pixel-size.")
    return SurfaceMap(grid, fragments, faces, positions[:, 2], pixel_size / frame.scale)


def close_gaps(surface: Reconstruction, drawn: SurfaceMap, frame: MapFrame, selection: Selection) -> Reconstruction:
    """Add a level square at each selected pixel of a narrow gap, as is left where surfaces of different heights meet.

    A morphological closing of the heights carries the lower surface on to the foot of the higher one.
    """
    grid, side = drawn.grid, 2 * round(_MAX_GAP * surface.voxel_size / drawn.pixel_size / 2) + 1
    heights = np.where(drawn.valid, drawn.heights(), -np.inf)
    closed = cv2.morphologyEx(heights, cv2.MORPH_CLOSE, np.ones((side, side), np.uint8), borderValue=(-np.inf,))
    rows, columns = np.nonzero(np.isfinite(closed) & ~drawn.valid)
    x, y = grid.left + (columns + 0.5) * grid.pixel_size, grid.top - (rows + 0.5) * grid.pixel_size
    centers = frame.to_project(np.column_stack([x, y, closed[rows, columns]]))
    square = np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)]) * grid.pixel_size / 2
    corners = (centers[selection.contains(centers), None] + square @ np.linalg.inv(frame.jacobian).T).reshape(-1, 3)
    faces = np.arange(len(corners), dtype=np.int32).reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
    return replace(
        surface,
        vertices=np.vstack([surface.vertices, corners]),
        faces=np.vstack([surface.faces, faces + len(surface.vertices)]),
        confidence=np.pad(surface.confidence, (0, len(corners))),
    )


def _rasterize(positions: np.ndarray, faces: np.ndarray, grid: RasterGrid) -> Fragments:
    """Have the perspective rasterizer draw `positions` [V, 3] orthographically.

    Each vertex is put on the ray of its pixel, at an inverse depth that is linear in its height. The range of those is
    small, so that perspective-correct interpolation is as good as linear.
    """
    heights = positions[:, 2] - positions[:, 2].min()
    inv_depth = 1 + _DEPTH_RANGE * heights / (heights.max() or 1)
    rays = np.column_stack([(positions[:, :2] - (grid.left, grid.top)) / grid.pixel_size, -np.ones(len(positions))])
    return rasterize(rays / inv_depth[:, None], faces, Camera(grid.width, grid.height, 1, 1, 0, 0, np.eye(4)))


def _in_squares(valid: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """List the flat indices [N] of the `valid` pixels square by square, with where each square starts [P + 1]."""
    indices = np.where(valid, np.arange(valid.size, dtype=np.int32).reshape(valid.shape), -1)
    indices = np.pad(indices, [(0, -length % side) for length in valid.shape], constant_values=-1)
    squares = indices.reshape(len(indices) // side, side, -1, side).swapaxes(1, 2).reshape(-1, side**2)
    counts = np.count_nonzero(squares >= 0, axis=1)
    return squares[squares >= 0], np.append(0, np.cumsum(counts[counts > 0]))


def _least_pixel_size(extent: np.ndarray) -> float:
    return float(np.sqrt(np.prod(extent) / min(MAX_PIXELS, free_host_memory() / _BYTES_PER_PIXEL)))


def _rounded_up(length: float) -> float:
    """Keep two significant digits."""
    step = 10 ** (np.floor(np.log10(length)) - 1)
    return float(f"{np.ceil(length / step) * step:.2g}")
