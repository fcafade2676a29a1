"""These controls set a dynamic model's time, and a NeRF-W model's appearance."""

from collections.abc import Sequence

import numpy as np
import viser

from nvs.viewer.renderer import DisplayedModel
from nvs.viewer.task_queue import NONE, TaskQueue, valid_unicode


def add_conditions(
    server: viser.ViserServer, tasks: TaskQueue, displayed: DisplayedModel, photos: Sequence[str]
) -> None:
    """`photos` are the names of those that the model was trained on."""
    if displayed.model.time_range is not None:
        first, last = displayed.model.time_range
        slider = server.gui.add_slider("Time", 0.0, 1.0, 0.005, 0.0)

        def set_time(_: object) -> None:
            share = float(np.clip(np.nan_to_num(slider.value), 0, 1))  # any number can be typed beside the slider
            displayed.set_time(first + share * (last - first))

        slider.on_update(tasks.callback(set_time))
    if displayed.model.appearances is not None:
        numbers = {valid_unicode(name): number for number, name in enumerate(photos)}
        dropdown = server.gui.add_dropdown("Appearance", [NONE, *numbers])
        dropdown.on_update(tasks.callback(lambda _: displayed.set_appearance(numbers.get(dropdown.value))))
