"""This module averages values over each vertex's neighbors, as a sparse matrix."""

import numpy as np
from scipy.sparse import coo_array, csr_array, diags_array


def neighbor_means(faces: np.ndarray, vertex_count: int) -> csr_array:
    """Return the matrix [V, V] that takes the mean over each vertex and those that share a face with it."""
    starts, ends, own = faces.ravel(), np.roll(faces, -1, axis=1).ravel(), np.arange(vertex_count, dtype=faces.dtype)
    pairs = np.concatenate([starts, ends, own]), np.concatenate([ends, starts, own])
    joined = coo_array((np.ones(len(pairs[0]), bool), pairs), shape=(vertex_count, vertex_count)).tocsr()
    return diags_array(1 / np.diff(joined.indptr)) @ joined
