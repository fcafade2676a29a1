"""Keyframes, the path through them, and saving it for `nvs render --path`."""

import json
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import viser

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.camera_path import (
    MAX_SIDE,
    CameraPath,
    path_as_json,
    path_through,
    read_camera_path,
    write_camera_path,
)
from nvs.geometry.keyframes import Keyframe, glide
from nvs.project.directory import Project
from nvs.viewer.desk import NONE, Desk, plain
from nvs.viewer.space import Space

MOST_KEYFRAMES = 100
PATHS = "paths"  # the project's folder

_PREVIEWED = 200  # frames
_COLOUR = (255, 80, 160)


class PathPanel:
    def __init__(self, server: viser.ViserServer, desk: Desk, space: Space, project: Project | None) -> None:
        self.saved: list[Path] = []
        self._scene, self._desk, self._space, self._project = server.scene, desk, space, project
        self._keyframes: list[Keyframe] = []
        self._preview: list[Keyframe] = []
        self._chosen = -1  # the keyframe that was last added or visited
        self._group = server.scene.add_frame("/path", show_axes=False)
        self._marks: list[viser.SceneNodeHandle] = []
        gui = server.gui
        with gui.add_folder("Path"):
            add = gui.add_button("Add keyframe", hint="This view, after the chosen keyframe.")
            self._number = gui.add_dropdown("Keyframe", [NONE])
            self._remove = gui.add_button("Remove keyframe")
            self._place = gui.add_slider("Preview", 0, _PREVIEWED - 1, 1, 0)
            self._shown = gui.add_checkbox("Show path", True)
            self._loop = gui.add_checkbox("Loop", False)
            self._seconds = gui.add_number("Seconds", 8.0, min=0.1, max=1200, step=0.1)
            self._size = gui.add_vector2("Size", (1280, 720), min=(1, 1), max=(MAX_SIDE, MAX_SIDE), step=1)
            self._save = gui.add_button("Save path")
            self._file = gui.add_dropdown("Open", [NONE, *self._files()], visible=bool(self._files()))
        add.on_click(desk.will(self._add, lambda event: space.seen_by(event.client.camera)))
        self._number.on_update(desk.will(lambda event: self._visit(int(self._number.value) - 1, event)))
        self._remove.on_click(desk.will(self._drop))
        self._place.on_update(desk.will(lambda event: self._stand(self._preview[int(self._place.value)], event)))
        self._shown.on_update(desk.will(lambda _: self._show(self._shown.value)))
        self._loop.on_update(desk.will(lambda _: self._draw()))
        self._save.on_click(desk.will(self._write))
        self._file.on_update(desk.will(self._open))
        self._draw()

    def _add(self, frame: Keyframe) -> None:
        if len(self._keyframes) >= MOST_KEYFRAMES:
            raise NvsError(f"A path can have {MOST_KEYFRAMES} keyframes here. Save it, and start another.")
        self._chosen += 1
        self._keyframes.insert(self._chosen, frame)
        self._draw()

    def _drop(self, _: Any) -> None:
        del self._keyframes[self._chosen]
        self._chosen = min(self._chosen, len(self._keyframes) - 1)
        self._draw()

    def _visit(self, index: int, event: Any) -> None:
        self._space.move(event.client.camera, self._keyframes[index])
        self._chosen, self._number.value = index, str(index + 1)

    def _stand(self, frame: Keyframe, event: Any) -> None:
        self._show(False)  # the line would run through the camera
        self._space.move(event.client.camera, frame)

    def _show(self, shown: bool) -> None:
        self._shown.value = self._group.visible = shown

    def _draw(self) -> None:
        keyframes = self._keyframes
        self._number.options = tuple(str(index + 1) for index in range(len(keyframes))) or (NONE,)
        self._number.value = self._number.options[self._chosen]
        self._number.disabled = self._remove.disabled = not keyframes
        self._place.disabled = self._save.disabled = len(keyframes) < 2
        while self._marks:
            self._marks.pop().remove()
        for index, frame in enumerate(keyframes):
            frustum = self._scene.add_camera_frustum(
                f"/path/{index}",
                aspect=16 / 9,
                scale=0.08,
                thickness=2,
                thickness_units="screen",
                color=_COLOUR,
                **self._space.frustum(frame),
            )
            frustum.on_click(self._desk.will(partial(self._visit, index)))
            self._marks.append(frustum)
        if len(keyframes) > 1:
            self._preview = glide(keyframes, _PREVIEWED, loop=self._loop.value, distance=self._space.distance)
            line = self._space.enter(np.array([frame.pose[:3, 3] for frame in self._preview]))
            segments = np.stack([line[:-1], line[1:]], axis=1)
            self._marks.append(
                self._scene.add_line_segments("/path/line", segments, _COLOUR, thickness=2, thickness_units="screen")
            )

    def _path(self) -> CameraPath:
        width, height = (round(side) for side in self._size.value)
        if not 1 <= min(width, height) <= max(width, height) <= MAX_SIDE:
            raise NvsError(f"Each side of the size must be from 1 to {MAX_SIDE}.")
        timing: dict[str, Any] = {"seconds": self._seconds.value, "loop": self._loop.value}
        return path_through(self._keyframes, (width, height), distance=self._space.distance, **timing)

    def _write(self, event: Any) -> None:
        """Under a new name that nvs chooses: a visitor names no file, and no path is lost to a later one."""
        if self._project is None:
            content = json.dumps(path_as_json(self._path()), indent=2, allow_nan=False).encode()
            event.client.send_file_download("camera_path.json", content, save_immediately=True)
            return
        files = (self._project.own_path(f"{PATHS}/path-{number}.json") for number in count(1))
        write_camera_path(file := next(each for each in files if not each.exists()), self._path())
        self.saved.append(file)
        self._file.options, self._file.visible = (NONE, *self._files()), True
        progress.note(f"Saved a path as {file}")
        self._desk.tell(f"Wrote {PATHS}/{file.name} in the project. Give it to nvs render as --path.")

    def _files(self) -> dict[str, str]:
        """The names of the project's paths, by how they are shown."""
        files = sorted(self._project.own_path(PATHS).glob("[!.]*.json")) if self._project else []
        return {plain(file.name): file.name for file in files}

    def _open(self, _: Any) -> None:
        name = self._files().get(self._file.value)
        if self._project is None or name is None:
            return
        path = read_camera_path(self._project.own_path(f"{PATHS}/{name}"))
        if not 1 <= len(path.keyframes) <= MOST_KEYFRAMES:
            raise NvsError(f"{name} has {len(path.keyframes)} keyframes. From 1 to {MOST_KEYFRAMES} can be edited.")
        self._keyframes, self._chosen = list(path.keyframes), len(path.keyframes) - 1
        self._loop.value, self._seconds.value, self._size.value = path.loop, path.seconds, (path.width, path.height)
        self._draw()
