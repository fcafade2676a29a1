"""The controls for a model that moves, or that has each photo's own light."""

from collections.abc import Sequence

import numpy as np
import viser

from nvs.viewer.canvas import Canvas
from nvs.viewer.desk import NONE, Desk, plain


def add_conditions(server: viser.ViserServer, desk: Desk, canvas: Canvas, photos: Sequence[str]) -> None:
    """`photos` are the names of those that the model was trained on."""
    if canvas.model.time_range is not None:
        first, last = canvas.model.time_range
        moment = server.gui.add_slider("Time", 0.0, 1.0, 0.005, 0.0)

        def set_time(_: object) -> None:
            share = float(np.clip(np.nan_to_num(moment.value), 0, 1))  # any number can be typed beside the slider
            canvas.set_time(first + share * (last - first))

        moment.on_update(desk.will(set_time))
    if canvas.model.appearances is not None:
        numbers = {plain(name): number for number, name in enumerate(photos)}
        light = server.gui.add_dropdown("Appearance", [NONE, *numbers])
        light.on_update(desk.will(lambda _: canvas.set_appearance(numbers.get(light.value))))
