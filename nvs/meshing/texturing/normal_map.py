"""This module bakes the normals of the surface before decimation into a tangent-space normal map."""

import numpy as np
from scipy.spatial import KDTree

from nvs.formats.meshes.mesh import face_area_vectors, normalized
from nvs.formats.meshes.tangents import tangent_frames
from nvs.meshing.cleanup.finishing import SurfaceDetail
from nvs.meshing.texturing.uv_atlas import UvAtlas, list_texels, paint
from nvs.resources import usable_cores

_MIN_TEXELS_PER_POINT = 0.3  # A map is not halved if that leaves fewer, by area.
_NUM_NEIGHBORS = 3
_MIN_COSINE = 0.1  # A normal that is further from the mesh's own belongs to the other side of a thin part.


def bake_normal_map(vertices: np.ndarray, faces: np.ndarray, atlas: UvAtlas, detail: SurfaceDetail) -> np.ndarray:
    """Return uint8 [S, S, 3] in the layout of the `atlas`, but no finer than the `detail` needs."""
    atlas = atlas.reduced(_reduction(atlas, len(detail.points)))
    texels, origin = list_texels(atlas), vertices[0]
    normals, tangents = tangent_frames(vertices, faces, atlas.uvs, atlas.faces)
    bitangents = np.cross(normals, tangents[:, :3]) * tangents[:, 3:]
    tangent, bitangent, normal = (
        normalized(texels.interpolate(each, atlas.faces)) for each in (tangents[:, :3], bitangents, normals)
    )

    tree = KDTree(detail.points - origin, balanced_tree=False, compact_nodes=False)
    points, wanted = texels.interpolate(vertices - origin, faces), 1e-3 * normal
    distances, nearest = tree.query(points, _NUM_NEIGHBORS, eps=0.5, workers=usable_cores())
    for distance, index in zip(distances.T, nearest.T, strict=True):
        found = detail.normals.take(index, axis=0, mode="clip")
        weights = (_dot(found, normal) > _MIN_COSINE) / (1 + (2 * distance / detail.spacing) ** 2)
        wanted += weights.astype(np.float32)[:, None] * found

    # Interpolated axes are not quite orthogonal, so this inverts them rather than projecting on them.
    duals = np.cross(bitangent, normal), np.cross(normal, tangent), np.cross(tangent, bitangent)
    local = np.column_stack([_dot(dual, wanted) for dual in duals]) * np.sign(_dot(duals[2], normal))[:, None]
    local[:, 2] = local[:, 2].clip(1e-9)
    return paint(atlas, texels, np.rint(127.5 + 127.5 * normalized(local)).astype(np.uint8))


def _reduction(atlas: UvAtlas, point_count: int) -> int:
    """Return the power of two by which the normal map is smaller than the texture."""
    factor, texels = 1, np.abs(face_area_vectors(np.pad(atlas.uvs, ((0, 0), (0, 1))), atlas.faces)).sum()
    while (
        np.gcd(atlas.size, atlas.cell_size) > factor
        and texels / (2 * factor) ** 2 > _MIN_TEXELS_PER_POINT * point_count
    ):
        factor *= 2
    return factor


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)
