"""This module averages values over each vertex's neighbors, as a sparse matrix."""

import numpy as np
from scipy.sparse import csr_array, eye_array

from nvs.formats.meshes.mesh import incidence


def neighbor_means(faces: np.ndarray, vertex_count: int) -> csr_array:
    """Return the matrix [V, V] that takes the mean over each vertex and those that share a face with it."""
    touches = incidence(faces, vertex_count, bool)
    joined = touches.tocsr() @ touches.T + eye_array(vertex_count, dtype=bool, format="csr")
    counts = np.diff(joined.indptr)
    return csr_array(((1 / counts).repeat(counts), joined.indices, joined.indptr), shape=joined.shape)
