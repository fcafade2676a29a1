"""Which corrections a capture gets when the user does not say."""

import numpy as np

from nvs.geometry.depths import typical_depths
from nvs.models.learning import TrainingSet
from nvs.project.directory import Project
from nvs.training.agreement import measure_disagreement

# Fitting what is right already only adds noise. Bundle-adjusted poses measure 0.1 to 0.2 pixels, and photos with
# one exposure 0.003 to 0.006.
_MOST_PIXELS = 1.0
_MOST_BRIGHTNESS = 0.01


def choose_corrections(
    project: Project, data: TrainingSet, refine_poses: bool | None, appearance: bool | None
) -> tuple[bool, bool]:
    """Fill in what is None: each is on if the training photos disagree in that respect."""
    source = project.manifest.get("source")
    is_rendered = isinstance(source, dict) and source.get("kind") == "blender"  # its highlights would pass for exposure
    found = None
    if None in (refine_poses, appearance) and not is_rendered:
        views = data.photos.views
        depths = typical_depths([view.camera for view in views], data.points)
        found = measure_disagreement(views, float(np.median(depths)))
    if refine_poses is None:
        refine_poses = found is not None and found.pixels > _MOST_PIXELS
    if appearance is None:
        appearance = found is not None and found.brightness > _MOST_BRIGHTNESS
    return bool(refine_poses), bool(appearance)
