"""These controls set a dynamic model's time, a NeRF-W model's appearance, and a light field's focus."""

from collections.abc import Sequence

import numpy as np
import viser

from nvs.viewer.renderer import DisplayedModel
from nvs.viewer.task_queue import NONE, TaskQueue, valid_unicode

_FOCUS_MARGIN = 1.5  # The focus goes this many times nearer and farther than the scene.


def add_conditions(
    server: viser.ViserServer, tasks: TaskQueue, displayed: DisplayedModel, photos: Sequence[str]
) -> None:
    """`photos` are the names of those that the model was trained on."""
    if displayed.model.time_range is not None:
        first, last = displayed.model.time_range
        slider = server.gui.add_slider("Time", 0.0, 1.0, 0.005, 0.0)

        def set_time(_: object) -> None:
            displayed.set_time(first + _share(slider.value) * (last - first))

        slider.on_update(tasks.callback(set_time))
    if displayed.model.appearances is not None:
        numbers = {valid_unicode(name): number for number, name in enumerate(photos)}
        dropdown = server.gui.add_dropdown("Appearance", [NONE, *numbers])
        dropdown.on_update(tasks.callback(lambda _: displayed.set_appearance(numbers.get(dropdown.value))))
    if (own := displayed.model.focusing) is not None:
        near, far = min(own.near, own.focus) / _FOCUS_MARGIN, max(own.far, own.focus) * _FOCUS_MARGIN
        start = (1 / near - 1 / own.focus) / (1 / near - 1 / far)
        focus = server.gui.add_slider("Focus", 0.0, 1.0, 0.005, start, hint=f"From a depth of {near:.3g} to {far:.3g}.")
        aperture = server.gui.add_slider("Aperture", 0.0, 1.0, 0.01, own.aperture)

        def set_focus(_: object) -> None:  # Blur is linear in inverse depth, and so is the slider.
            displayed.set_focus(1 / (1 / near + _share(focus.value) * (1 / far - 1 / near)), _share(aperture.value))

        for each in (focus, aperture):
            each.on_update(tasks.callback(set_focus))


def _share(value: float) -> float:
    """Any number can be typed beside a slider."""
    return float(np.clip(np.nan_to_num(value), 0, 1))
