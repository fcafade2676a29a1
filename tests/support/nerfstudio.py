"""The frame that nerfstudio trains in, from its documented steps."""

import numpy as np
from scipy.spatial.transform import Rotation

from nvs.geometry.poses import rigid


def nerfstudio_frame(poses, orientation="up", centre="poses", scale_factor=1.0):
    """The rigid [4, 4] transform and the scale that it gives a dataset's poses [N, 4, 4]. None skips a step."""
    positions, up = poses[:, :3, 3], poses[:, :3, 1].mean(0)
    if orientation == "pca":
        normal = np.linalg.svd(positions - positions.mean(0))[2][-1]
        up = normal * np.sign(normal @ up)
    rotation = Rotation.align_vectors([[0, 0, 1]], [up])[0].as_matrix() if orientation else np.eye(3)
    across = np.eye(3) - poses[:, :3, 2, None] * poses[:, None, :3, 2]
    focus = np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, positions))
    origin = {"poses": positions.mean(0), "focus": focus, None: np.zeros(3)}[centre]
    scale = scale_factor / np.abs((positions - origin) @ rotation.T).max() if scale_factor else 1.0
    return rigid(rotation, -rotation @ origin), float(scale)
