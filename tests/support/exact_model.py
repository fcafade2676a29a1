"""A generated scene in the place of a trained model, so that tests have exact truth and need no training."""

import numpy as np
import torch

from nvs.models.interface import WHITE, Geometry, Rendering


class ExactModel:
    """Shows `scene` scaled by `scale` and then moved by `shift`."""

    device = torch.device("cpu")

    def __init__(self, scene, scale=1.0, shift=(0.0, 0.0, 0.0), samples=1):
        self.scene, self.scale, self.shift, self.samples = scene, scale, np.array(shift), samples

    def placed(self, camera):
        """The camera that sees of this model what `camera` sees of the scene."""
        pose = camera.pose.copy()
        pose[:3, 3] = camera.position * self.scale + self.shift
        return camera.at(pose)

    def render(self, viewpoint, *, geometry=False):
        pose = viewpoint.camera.pose.copy()
        pose[:3, 3] = (viewpoint.camera.position - self.shift) / self.scale
        camera = viewpoint.camera.at(pose)
        picture = torch.from_numpy(self.scene.picture(camera, self.samples)).permute(2, 0, 1)
        colour = picture[:3] + (1 - picture[3]) * torch.tensor(viewpoint.background or WHITE)[:, None, None]
        if not geometry:
            return Rendering(colour, picture[3])
        surface = self.scene.surface(camera)
        depth = torch.from_numpy(surface.depth) * self.scale
        return Rendering(colour, picture[3], Geometry(depth, depth, torch.from_numpy(surface.normal).permute(2, 0, 1)))

    def tensors(self):
        return {}
