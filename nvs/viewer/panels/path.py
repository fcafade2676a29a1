"""This panel edits keyframes, previews the camera path through them, and saves it for `nvs render --path`."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import viser

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.camera_path import MAX_SIDE, path_as_json, path_through, read_camera_path
from nvs.formats.files import write_json
from nvs.geometry.keyframes import Keyframe, interpolate_keyframes
from nvs.project.reference_poses import in_current_frame, photo_poses
from nvs.viewer.scene import MAX_VISER_COORDINATE, ViewerScene, is_valid_camera
from nvs.viewer.task_queue import NONE, TaskQueue, error_message, set_options, valid_unicode

MAX_KEYFRAMES = 100
PATHS = "paths"  # the project's folder

_PREVIEW_FRAMES = 200  # frames
_SECONDS = (0.1, 1200)  # the shortest path and the longest
_COLOR = (255, 80, 160)


@dataclass(frozen=True)
class _PathState:
    """This is all that the panel says about a path. Two are equal if their Keyframe objects and settings are."""

    keyframes: tuple[Keyframe, ...]
    loop: bool
    seconds: float
    size: tuple[int, int]


class PathPanel:
    def __init__(self, server: viser.ViserServer, tasks: TaskQueue, info: ViewerScene) -> None:
        self.saved: list[Path] = []
        self._server, self._tasks, self._viser_frame, self._project = server, tasks, info.viser_frame, info.project
        self._references = info.references
        self._keyframes: list[Keyframe] = []
        self._preview: list[Keyframe] = []
        self._removed: list[tuple[int, Keyframe]] = []  # each with the index that it had
        self._selected = -1  # the keyframe that was last added or visited
        self._on_disk: _PathState | None = None  # what was last saved or opened
        self._group = server.scene.add_frame("/path", show_axes=False)
        self._nodes: list[viser.SceneNodeHandle] = []
        gui = server.gui
        with gui.add_folder("Path"):
            add = gui.add_button("Add keyframe", hint="This view, after the chosen keyframe.")
            self._number = gui.add_dropdown("Keyframe", [NONE], hint="Choose one, and go there.")
            self._status = gui.add_text("Chosen", "", disabled=True)
            self._remove = gui.add_button("Remove keyframe")
            self._undo = gui.add_button("Undo remove")
            self._slider = gui.add_slider("Preview", 0, _PREVIEW_FRAMES - 1, 1, 0)
            self._shown = gui.add_checkbox("Show path", True)
            self._loop = gui.add_checkbox("Loop", False)
            self._seconds = gui.add_number("Seconds", 8.0, min=_SECONDS[0], max=_SECONDS[1], step=0.1)
            self._size = gui.add_vector2("Size", (1280, 720), min=(1, 1), max=(MAX_SIDE, MAX_SIDE), step=1)
            self._save = gui.add_button("Save path")
            self._file = gui.add_dropdown("Open", [NONE], visible=False)
        add.on_click(tasks.callback(self._add, self._view_of))
        tasks.on_choice(self._number, self._go_to_number)
        self._remove.on_click(tasks.callback(self._remove_selected))
        self._undo.on_click(tasks.callback(self._restore))
        self._slider.on_update(tasks.callback(self._scrub))
        self._shown.on_update(tasks.callback(lambda _: self._show(self._shown.value)))
        self._loop.on_update(tasks.callback(lambda _: self._draw()))
        self._save.on_click(tasks.callback(self._save_for))
        tasks.on_choice(self._file, self._open)
        tasks.poll(self._list_files)
        self._list_files()
        self._draw()

    def keep_unsaved(self) -> str:
        """Save the keyframes unless they are saved already, and return a sentence on that, which may be empty.

        If they cannot be written, each open page downloads them.
        """
        if not self._has_unsaved():
            return ""
        try:
            return f"The unsaved keyframes were kept as {self._write()}."
        except (NvsError, OSError) as error:
            clients = self._server.get_clients().values()
            for client in clients:
                self._download(client)
            fate = "were sent to the browser as a download" if clients else "are lost"
            return f"The unsaved keyframes {fate}, because they could not be written. {error_message(error)}"

    def _view_of(self, event: Any) -> Keyframe | None:
        return self._viser_frame.keyframe_of(event.client.camera) if is_valid_camera(event.client.camera) else None

    def _add(self, frame: Keyframe | None) -> None:
        if frame is None:
            raise NvsError("This view cannot be a keyframe. Move the camera back to the scene.")
        self._insert(self._selected + 1, frame)

    def _insert(self, index: int, frame: Keyframe) -> None:
        if len(self._keyframes) >= MAX_KEYFRAMES:
            raise NvsError(f"A path can have {MAX_KEYFRAMES} keyframes here. Save it, and start another.")
        self._selected = min(index, len(self._keyframes))
        self._keyframes.insert(self._selected, frame)
        self._draw()

    def _remove_selected(self, _: Any) -> None:
        if self._keyframes:
            self._removed.append((self._selected, self._keyframes.pop(self._selected)))
            self._selected = min(self._selected, len(self._keyframes) - 1)
            self._draw()

    def _restore(self, _: Any) -> None:
        if self._removed:
            self._insert(*self._removed[-1])
            self._removed.pop()
            self._undo.visible = bool(self._removed)

    def _go_to_number(self, number: str, event: Any) -> None:
        if number in self._number.options:
            self._go_to(self._keyframes[int(number) - 1], event)

    def _go_to(self, frame: Keyframe, event: Any) -> None:
        if frame in self._keyframes:
            self._viser_frame.move_camera(event.client.camera, frame)
            self._selected = self._keyframes.index(frame)
            self._show_selected()

    def _scrub(self, event: Any) -> None:
        if self._preview:
            self._show(False)  # the line would run through the camera
            self._viser_frame.move_camera(
                event.client.camera, self._preview[min(max(int(self._slider.value), 0), _PREVIEW_FRAMES - 1)]
            )

    def _show(self, shown: bool) -> None:
        self._shown.value = self._group.visible = shown

    def _show_selected(self) -> None:
        self._status.value = f"{self._selected + 1} of {len(self._keyframes)}"
        self._status.visible = bool(self._keyframes)

    def _draw(self) -> None:
        keyframes, scene = self._keyframes, self._server.scene
        set_options(self._number, [NONE, *(str(index + 1) for index in range(len(keyframes)))])
        self._show_selected()
        self._number.disabled = self._remove.disabled = not keyframes
        self._slider.disabled = self._save.disabled = len(keyframes) < 2
        self._undo.visible = bool(self._removed)
        while self._nodes:
            self._nodes.pop().remove()
        for index, frame in enumerate(keyframes):
            frustum = scene.add_camera_frustum(
                f"/path/{index}",
                aspect=16 / 9,
                scale=0.08,
                thickness=2,
                thickness_units="screen",
                color=_COLOR,
                **self._viser_frame.frustum(frame),
            )
            frustum.on_click(self._tasks.callback(partial(self._go_to, frame)))
            self._nodes.append(frustum)
        self._preview = []
        if len(keyframes) > 1:
            self._preview = interpolate_keyframes(
                keyframes, _PREVIEW_FRAMES, loop=self._loop.value, distance=self._viser_frame.distance
            )
            line = self._viser_frame.to_viser(np.array([frame.pose[:3, 3] for frame in self._preview]))
            segments = np.stack([line[:-1], line[1:]], axis=1)
            self._nodes.append(
                scene.add_line_segments("/path/line", segments, _COLOR, thickness=2, thickness_units="screen")
            )

    def _state(self) -> _PathState:
        """A number beyond its control's limits counts as the limit, which the page shows once the typing is over."""
        seconds = float(np.clip(np.nan_to_num(self._seconds.value), *_SECONDS))
        width, height = np.clip(np.nan_to_num(self._size.value), 1, MAX_SIDE).round().astype(int).tolist()
        return _PathState(tuple(self._keyframes), self._loop.value, seconds, (width, height))

    def _has_unsaved(self) -> bool:
        return bool(self._keyframes) and self._state() != self._on_disk

    def _as_json(self, state: _PathState) -> dict[str, Any]:
        distance = self._viser_frame.distance
        path = path_through(state.keyframes, state.size, seconds=state.seconds, loop=state.loop, distance=distance)
        return path_as_json(replace(path, references=self._references))

    def _save_for(self, event: Any) -> None:
        if not self._keyframes:
            raise NvsError("There is no path to save yet. Move to a view, and press Add keyframe.")
        if self._project is None:
            self._download(event.client)
            return
        file = self._write()
        progress.note(f"Saved a path as {file}")
        self._tasks.notify(f"Wrote {PATHS}/{file.name} in the project. Give it to nvs render as --path.")
        self._list_files()

    def _download(self, client: viser.ClientHandle) -> None:
        state = self._state()
        content = json.dumps(self._as_json(state), indent=2, allow_nan=False).encode()
        client.send_file_download("camera_path.json", content, save_immediately=True)
        self._on_disk = state

    def _write(self) -> Path:
        """Save under a new name that nvs chooses, so that a visitor names no file and no path replaces another."""
        state, folder = self._state(), self._project.own_path(PATHS) if self._project else Path()
        content, file = self._as_json(state), _new_file(folder)
        try:
            write_json(file, content)
        except BaseException:
            file.unlink()
            raise
        self._on_disk = state
        self.saved.append(file)
        return file

    def _files(self) -> dict[str, str]:
        """Return the names of the project's path files, keyed by how they are shown."""
        files = sorted(self._project.own_path(PATHS).glob("[!.]*.json")) if self._project else []
        return {valid_unicode(file.name): file.name for file in files if file.is_file()}

    def _list_files(self) -> None:
        files = self._files()
        set_options(self._file, [NONE, *files])
        self._file.visible = bool(files)

    def _open(self, shown_name: str, _: Any) -> None:
        name = self._files().get(shown_name)
        if self._project is None or name is None:
            raise NvsError(f"{shown_name} is no longer in the project's {PATHS}/.")
        path = read_camera_path(self._project.own_path(f"{PATHS}/{name}"))
        path = in_current_frame(path, photo_poses(self._project), name)
        if not 1 <= len(path.keyframes) <= MAX_KEYFRAMES:
            raise NvsError(f"{name} has {len(path.keyframes)} keyframes. From 1 to {MAX_KEYFRAMES} can be edited.")
        if (
            np.abs(self._viser_frame.to_viser(np.array([frame.pose[:3, 3] for frame in path.keyframes]))).max()
            >= MAX_VISER_COORDINATE
        ):
            raise NvsError(f"The keyframes of {name} are too far from this scene to be shown.")
        if self._has_unsaved():
            self._tasks.notify(f"The keyframes that were here are kept as {PATHS}/{self._write().name}.")
        self._keyframes, self._selected, self._removed = list(path.keyframes), len(path.keyframes) - 1, []
        self._loop.value, self._size.value = path.loop, (float(path.width), float(path.height))
        self._seconds.value = float(np.clip(path.seconds, *_SECONDS))
        self._on_disk = self._state()
        self._draw()


def _new_file(folder: Path) -> Path:
    """Create an empty path-N.json under the first free name, which another viewer then cannot take."""
    folder.mkdir(exist_ok=True)
    for number in count(1):
        file = folder / f"path-{number}.json"
        with suppress(FileExistsError):
            file.touch(exist_ok=False)
            break
    return file
