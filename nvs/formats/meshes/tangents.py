"""This module gives a textured mesh the tangent frames that its normal map is expressed in.

The convention is glTF's, which is also OpenGL's. A map's red runs along the tangent, towards the image's right. Its
green runs along the bitangent, towards the image's top, and its blue along the normal.
"""

import numpy as np

from nvs.formats.meshes.mesh import normalized, vertex_normals


def uv_owners(faces: np.ndarray, uv_faces: np.ndarray, uv_count: int) -> np.ndarray:
    """Return the vertex [T] that each UV belongs to."""
    owners = np.zeros(uv_count, int)
    owners[uv_faces] = faces
    return owners


def tangent_frames(
    vertices: np.ndarray, faces: np.ndarray, uvs: np.ndarray, uv_faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each UV's unit normal [T, 3] and tangent [T, 4]. The bitangent is cross(normal, tangent xyz) times w.

    As in MikkTSpace, which readers of OBJ use, the faces' tangents are weighted by their angles at the vertex.
    """
    normals = vertex_normals(vertices, faces)[uv_owners(faces, uv_faces, len(uvs))]
    edges = vertices[np.roll(faces, -1, axis=1)] - vertices[faces]
    (du1, dv1), (du2, dv2) = (uvs[uv_faces[:, 1:]] - uvs[uv_faces[:, :1]]).transpose(1, 2, 0)
    winding = np.sign(du1 * dv2 - du2 * dv1)  # It is negative where the image is not mirrored, because v runs down.
    along_u = (edges[:, 0] * dv2[:, None] + edges[:, 2] * dv1[:, None]) * winding[:, None]
    edges = normalized(edges)
    angles = np.arccos(-(edges * np.roll(edges, 1, axis=1)).sum(2).clip(-1, 1))
    corners = normalized(_across(along_u[:, None], normals[uv_faces])) * angles[..., None]
    fields = *corners.reshape(-1, 3).T, (angles * winding[:, None]).ravel()
    sums = np.column_stack([np.bincount(uv_faces.ravel(), each, len(uvs)) for each in fields])
    fallback = np.eye(3)[np.abs(normals).argmin(1)]  # for UVs whose faces have no area
    tangents = normalized(_across(sums[:, :3] + 1e-6 * fallback, normals))
    return normals, np.column_stack([tangents, np.where(sums[:, 3] > 0, -1, 1)])


def _across(vectors: np.ndarray, normals: np.ndarray) -> np.ndarray:
    return vectors - normals * (vectors * normals).sum(-1, keepdims=True)
