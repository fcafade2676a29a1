"""The crop box: one handle to move and turn it, and an arrow on each side. It is saved whenever one is let go."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from typing import Any

import numpy as np
import viser

from nvs.errors import NvsError
from nvs.geometry.box import Box
from nvs.geometry.poses import quaternion_to_rotation, rotation_to_quaternion
from nvs.project.crop import read_crop, write_crop
from nvs.project.directory import Project
from nvs.viewer.desk import Desk
from nvs.viewer.space import Space

_SIDES = list(product(range(3), (-1, 1)))  # an axis of the box, and a direction along it
_EDGES = np.array([pair for pair in combinations(range(8), 2) if (pair[0] ^ pair[1]).bit_count() == 1])  # by corners
_USUAL, _THINNEST = 0.6, 0.002  # sizes, as shares of the cameras' distance


@dataclass(frozen=True, eq=False)
class _Drag:
    position: np.ndarray  # [3] in the browser's frame
    quaternion: np.ndarray  # [4]
    held: viser.TransformControlsHandle | None  # None once it is let go

    @classmethod
    def of(cls, event: viser.TransformControlsEvent) -> "_Drag":
        handle = event.target
        return cls(handle.position.copy(), handle.wxyz.copy(), None if event.phase == "end" else handle)


class CropPanel:
    def __init__(
        self, server: viser.ViserServer, desk: Desk, space: Space, project: Project, dim: Callable[[Box | None], None]
    ) -> None:
        self._space, self._project, self._dim = space, project, dim
        saved = read_crop(project)
        self._usual = Box(space.centre, np.full(3, _USUAL * space.distance))
        self._box = saved or self._usual  # kept while cropping is off, so that a stray click loses nothing
        with server.gui.add_folder("Crop"):
            self._used = server.gui.add_checkbox("Crop exports", saved is not None)
            self._shown = server.gui.add_checkbox("Edit box", False)
            self._reset = server.gui.add_button("Reset box")
        self._used.on_update(desk.will(self._switch))
        self._shown.on_update(desk.will(lambda _: self._draw()))
        self._reset.on_click(desk.will(lambda _: self._change(self._usual)))

        add_handle = partial(server.scene.add_transform_controls, depth_test=False, disable_sliders=True)
        self._group = server.scene.add_frame("/crop", show_axes=False, visible=False)
        self._outline = server.scene.add_line_segments(
            "/crop/outline", np.zeros((12, 2, 3)), (255, 220, 0), thickness=2, thickness_units="screen"
        )
        self._centre = add_handle("/crop/centre", scale=0.4)
        self._centre.on_update(desk.will(self._move, _Drag.of))
        self._arrows = {}
        for index, side in enumerate(_SIDES):
            self._arrows[side] = add_handle(
                f"/crop/side-{index}", scale=0.3, active_axes=(True, False, False), disable_rotations=True
            )
            self._arrows[side].on_update(desk.will(partial(self._stretch, *side), _Drag.of))
        self._draw()

    def _switch(self, _: Any) -> None:
        self._shown.value = self._used.value
        self._change(self._box)

    def _move(self, drag: _Drag) -> None:
        centre, axes = self._space.leave(drag.position), quaternion_to_rotation(drag.quaternion)
        self._change(Box(centre, self._box.size, axes), drag.held)

    def _stretch(self, axis: int, sign: int, drag: _Drag) -> None:
        """The opposite side stays where it is."""
        box, size = self._box, self._box.size.copy()
        outwards = sign * box.axes[:, axis]
        opposite = box.centre - outwards * size[axis] / 2
        reach = (self._space.leave(drag.position) - opposite) @ outwards
        size[axis] = max(reach, _THINNEST * self._space.distance)
        self._change(replace(box, centre=opposite + outwards * size[axis] / 2, size=size), drag.held)

    def _change(self, box: Box, held: viser.TransformControlsHandle | None = None) -> None:
        if not np.isfinite(box.corners()).all():
            raise NvsError("The box cannot go there.")
        self._box = box
        self._draw(held)
        if held is None:
            write_crop(self._project, box if self._used.value else None)

    def _draw(self, held: viser.TransformControlsHandle | None = None) -> None:
        """The handle that is `held` is the browser's to place."""
        box, editing = self._box, self._used.value and self._shown.value
        self._shown.visible, self._reset.visible, self._group.visible = self._used.value, editing, editing
        self._outline.points = self._space.enter(box.corners()[_EDGES]).astype(np.float32)
        places = [(self._centre, box.centre, box.axes)]
        for (axis, sign), arrow in self._arrows.items():
            axes = np.roll(box.axes, -axis, axis=1) * (sign, sign, 1)  # its x points outwards
            places.append((arrow, box.centre + axes[:, 0] * box.size[axis] / 2, axes))
        for handle, position, axes in places:
            if handle is not held:
                handle.position, handle.wxyz = self._space.enter(position), rotation_to_quaternion(axes)
        self._dim(box if editing else None)
