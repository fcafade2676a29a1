"""Simple exact scenes, and cameras for them."""

from pathlib import Path

import numpy as np
import trimesh

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.project.views import View
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Sphere
from tests.support.exact_model import ExactModel


def plain(*shapes, texel=0.1):
    """A model whose colour tells the position."""
    return ExactModel(
        SyntheticScene([Solid(shape, lambda points: 0.5 + 0.3 * np.sin(points), texel) for shape in shapes])
    )


def views_from(positions, targets):
    poses = [look_at(*pair) for pair in zip(positions, np.broadcast_to(targets, positions.shape), strict=True)]
    return [View(f"{i}.png", Camera(80, 80, 90, 90, 37, 42, pose), Path()) for i, pose in enumerate(poses)]


BALL = Sphere((0, 0, 0), (1, 1, 1))
ALL_ROUND = views_from(3.5 * trimesh.creation.icosphere(1).vertices, np.zeros(3))


def as_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
