"""Keyframes, the path through them, and saving it for `nvs render --path`."""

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
from nvs.viewer.desk import NONE, Desk, explained, offer, plain
from nvs.viewer.exhibit import Exhibit
from nvs.viewer.space import FARTHEST, is_sound

MOST_KEYFRAMES = 100
PATHS = "paths"  # the project's folder

_PREVIEWED = 200  # frames
_SECONDS = (0.1, 1200)  # the shortest path and the longest
_COLOUR = (255, 80, 160)


@dataclass(frozen=True)
class _Draft:
    """All that the panel says about a path. Two are equal if they hold the same Keyframe objects and settings."""

    keyframes: tuple[Keyframe, ...]
    loop: bool
    seconds: float
    size: tuple[int, int]


class PathPanel:
    def __init__(self, server: viser.ViserServer, desk: Desk, exhibit: Exhibit) -> None:
        self.saved: list[Path] = []
        self._server, self._desk, self._space, self._project = server, desk, exhibit.space, exhibit.project
        self._references = exhibit.references
        self._keyframes: list[Keyframe] = []
        self._preview: list[Keyframe] = []
        self._removed: list[tuple[int, Keyframe]] = []  # each with the index that it had
        self._chosen = -1  # the keyframe that was last added or visited
        self._on_disk: _Draft | None = None  # what was last saved or opened
        self._group = server.scene.add_frame("/path", show_axes=False)
        self._marks: list[viser.SceneNodeHandle] = []
        gui = server.gui
        with gui.add_folder("Path"):
            add = gui.add_button("Add keyframe", hint="This view, after the chosen keyframe.")
            self._number = gui.add_dropdown("Keyframe", [NONE], hint="Choose one, and go there.")
            self._status = gui.add_text("Chosen", "", disabled=True)
            self._remove = gui.add_button("Remove keyframe")
            self._undo = gui.add_button("Undo remove")
            self._place = gui.add_slider("Preview", 0, _PREVIEWED - 1, 1, 0)
            self._shown = gui.add_checkbox("Show path", True)
            self._loop = gui.add_checkbox("Loop", False)
            self._seconds = gui.add_number("Seconds", 8.0, min=_SECONDS[0], max=_SECONDS[1], step=0.1)
            self._size = gui.add_vector2("Size", (1280, 720), min=(1, 1), max=(MAX_SIDE, MAX_SIDE), step=1)
            self._save = gui.add_button("Save path")
            self._file = gui.add_dropdown("Open", [NONE], visible=False)
        add.on_click(desk.will(self._add, self._view_of))
        desk.on_choice(self._number, self._visit_number)
        self._remove.on_click(desk.will(self._drop))
        self._undo.on_click(desk.will(self._restore))
        self._place.on_update(desk.will(self._fly))
        self._shown.on_update(desk.will(lambda _: self._show(self._shown.value)))
        self._loop.on_update(desk.will(lambda _: self._draw()))
        self._save.on_click(desk.will(self._save_for))
        desk.on_choice(self._file, self._open)
        desk.poll(self._list_files)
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
            return f"The unsaved keyframes {fate}, because they could not be written. {explained(error)}"

    def _view_of(self, event: Any) -> Keyframe | None:
        return self._space.seen_by(event.client.camera) if is_sound(event.client.camera) else None

    def _add(self, frame: Keyframe | None) -> None:
        if frame is None:
            raise NvsError("This view cannot be a keyframe. Move the camera back to the scene.")
        self._insert(self._chosen + 1, frame)

    def _insert(self, index: int, frame: Keyframe) -> None:
        if len(self._keyframes) >= MOST_KEYFRAMES:
            raise NvsError(f"A path can have {MOST_KEYFRAMES} keyframes here. Save it, and start another.")
        self._chosen = min(index, len(self._keyframes))
        self._keyframes.insert(self._chosen, frame)
        self._draw()

    def _drop(self, _: Any) -> None:
        if self._keyframes:
            self._removed.append((self._chosen, self._keyframes.pop(self._chosen)))
            self._chosen = min(self._chosen, len(self._keyframes) - 1)
            self._draw()

    def _restore(self, _: Any) -> None:
        if self._removed:
            self._insert(*self._removed[-1])
            self._removed.pop()
            self._undo.visible = bool(self._removed)

    def _visit_number(self, number: str, event: Any) -> None:
        if number in self._number.options:
            self._visit(self._keyframes[int(number) - 1], event)

    def _visit(self, frame: Keyframe, event: Any) -> None:
        if frame in self._keyframes:
            self._space.move(event.client.camera, frame)
            self._chosen = self._keyframes.index(frame)
            self._show_chosen()

    def _fly(self, event: Any) -> None:
        if self._preview:
            self._show(False)  # the line would run through the camera
            self._space.move(event.client.camera, self._preview[min(max(int(self._place.value), 0), _PREVIEWED - 1)])

    def _show(self, shown: bool) -> None:
        self._shown.value = self._group.visible = shown

    def _show_chosen(self) -> None:
        self._status.value = f"{self._chosen + 1} of {len(self._keyframes)}"
        self._status.visible = bool(self._keyframes)

    def _draw(self) -> None:
        keyframes, scene = self._keyframes, self._server.scene
        offer(self._number, [NONE, *(str(index + 1) for index in range(len(keyframes)))])
        self._show_chosen()
        self._number.disabled = self._remove.disabled = not keyframes
        self._place.disabled = self._save.disabled = len(keyframes) < 2
        self._undo.visible = bool(self._removed)
        while self._marks:
            self._marks.pop().remove()
        for index, frame in enumerate(keyframes):
            frustum = scene.add_camera_frustum(
                f"/path/{index}",
                aspect=16 / 9,
                scale=0.08,
                thickness=2,
                thickness_units="screen",
                color=_COLOUR,
                **self._space.frustum(frame),
            )
            frustum.on_click(self._desk.will(partial(self._visit, frame)))
            self._marks.append(frustum)
        self._preview = []
        if len(keyframes) > 1:
            self._preview = interpolate_keyframes(
                keyframes, _PREVIEWED, loop=self._loop.value, distance=self._space.distance
            )
            line = self._space.enter(np.array([frame.pose[:3, 3] for frame in self._preview]))
            segments = np.stack([line[:-1], line[1:]], axis=1)
            self._marks.append(
                scene.add_line_segments("/path/line", segments, _COLOUR, thickness=2, thickness_units="screen")
            )

    def _draft(self) -> _Draft:
        """A number beyond its control's limits counts as the limit, which the page shows once the typing is over."""
        seconds = float(np.clip(np.nan_to_num(self._seconds.value), *_SECONDS))
        width, height = np.clip(np.nan_to_num(self._size.value), 1, MAX_SIDE).round().astype(int).tolist()
        return _Draft(tuple(self._keyframes), self._loop.value, seconds, (width, height))

    def _has_unsaved(self) -> bool:
        return bool(self._keyframes) and self._draft() != self._on_disk

    def _as_json(self, draft: _Draft) -> dict[str, Any]:
        distance = self._space.distance
        path = path_through(draft.keyframes, draft.size, seconds=draft.seconds, loop=draft.loop, distance=distance)
        return path_as_json(replace(path, references=self._references))

    def _save_for(self, event: Any) -> None:
        if not self._keyframes:
            raise NvsError("There is no path to save yet. Move to a view, and press Add keyframe.")
        if self._project is None:
            self._download(event.client)
            return
        file = self._write()
        progress.note(f"Saved a path as {file}")
        self._desk.tell(f"Wrote {PATHS}/{file.name} in the project. Give it to nvs render as --path.")
        self._list_files()

    def _download(self, client: viser.ClientHandle) -> None:
        draft = self._draft()
        content = json.dumps(self._as_json(draft), indent=2, allow_nan=False).encode()
        client.send_file_download("camera_path.json", content, save_immediately=True)
        self._on_disk = draft

    def _write(self) -> Path:
        """Under a new name that nvs chooses: a visitor names no file, and no path is lost to a later one."""
        draft, folder = self._draft(), self._project.own_path(PATHS) if self._project else Path()
        content, file = self._as_json(draft), _new_file(folder)
        try:
            write_json(file, content)
        except BaseException:
            file.unlink()
            raise
        self._on_disk = draft
        self.saved.append(file)
        return file

    def _files(self) -> dict[str, str]:
        """The names of the project's paths, by how they are shown."""
        files = sorted(self._project.own_path(PATHS).glob("[!.]*.json")) if self._project else []
        return {plain(file.name): file.name for file in files if file.is_file()}

    def _list_files(self) -> None:
        files = self._files()
        offer(self._file, [NONE, *files])
        self._file.visible = bool(files)

    def _open(self, shown_name: str, _: Any) -> None:
        name = self._files().get(shown_name)
        if self._project is None or name is None:
            raise NvsError(f"{shown_name} is no longer in the project's {PATHS}/.")
        path = read_camera_path(self._project.own_path(f"{PATHS}/{name}"))
        path = in_current_frame(path, photo_poses(self._project), name)
        if not 1 <= len(path.keyframes) <= MOST_KEYFRAMES:
            raise NvsError(f"{name} has {len(path.keyframes)} keyframes. From 1 to {MOST_KEYFRAMES} can be edited.")
        if np.abs(self._space.enter(np.array([frame.pose[:3, 3] for frame in path.keyframes]))).max() >= FARTHEST:
            raise NvsError(f"The keyframes of {name} are too far from this scene to be shown.")
        if self._has_unsaved():
            self._desk.tell(f"The keyframes that were here are kept as {PATHS}/{self._write().name}.")
        self._keyframes, self._chosen, self._removed = list(path.keyframes), len(path.keyframes) - 1, []
        self._loop.value, self._size.value = path.loop, (float(path.width), float(path.height))
        self._seconds.value = float(np.clip(path.seconds, *_SECONDS))
        self._on_disk = self._draft()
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
