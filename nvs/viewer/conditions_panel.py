"""The controls for a model that moves, or that has each photo's own light."""

from collections.abc import Sequence

import viser

from nvs.models.interface import Moving, Relightable
from nvs.viewer.canvas import Canvas
from nvs.viewer.desk import NONE, Desk, plain


def add_conditions(server: viser.ViserServer, desk: Desk, canvas: Canvas, photos: Sequence[str]) -> None:
    """`photos` are the names of those that the model was trained on."""
    if isinstance(canvas.model, Moving):
        first, last = canvas.model.span
        moment = server.gui.add_slider("Time", 0.0, 1.0, 0.005, 0.0)
        moment.on_update(desk.will(lambda _: canvas.set_time(first + moment.value * (last - first))))
    if isinstance(canvas.model, Relightable):
        numbers = {plain(name): number for number, name in enumerate(photos)}
        light = server.gui.add_dropdown("Appearance", [NONE, *numbers])
        light.on_update(desk.will(lambda _: canvas.set_appearance(numbers.get(light.value))))
