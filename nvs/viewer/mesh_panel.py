"""The project's exported meshes, which the browser draws itself."""

from pathlib import Path

import numpy as np
import viser

from nvs.errors import NvsError
from nvs.formats.meshes.io import MESH_FORMATS
from nvs.geometry.poses import rotation_to_quaternion
from nvs.project.directory import Project
from nvs.viewer.desk import Desk, offer, plain
from nvs.viewer.mesh_files import as_glb, is_mesh
from nvs.viewer.space import Space


class MeshPanel:
    def __init__(self, server: viser.ViserServer, desk: Desk, space: Space, project: Project) -> None:
        self._scene, self._desk, self._space, self._project = server.scene, desk, space, project
        self._files: dict[str, Path] = {}  # by how they are shown, the newest first; empty while no mesh is to be shown
        self._mesh: viser.GlbHandle | None = None
        self._loaded: tuple[Path, int] | None = None  # the file that was last tried, and when it had been written
        self._name = server.gui.add_dropdown("File", [""], visible=False)
        self._in_source = server.gui.add_checkbox(
            "Source frame", False, visible=False, hint="The file was exported with --frame source."
        )
        self._name.on_update(desk.will(lambda _: self._load()))
        self._in_source.on_update(desk.will(lambda _: self._load()))
        desk.poll(self._follow_exports)

    def show(self) -> None:
        """Start with the newest. If there is none, this raises and changes nothing."""
        self._list_files()
        self._name.value = next(iter(self._files))
        self._name.visible = self._in_source.visible = True
        self._desk.attempt(self._load)  # another file may be sound

    def hide(self) -> None:
        self._remove()
        self._files = {}
        self._name.visible = self._in_source.visible = False

    def _list_files(self) -> None:
        files = list(filter(is_mesh, self._project.exports_folder.glob("[!.]*")))
        if not files:
            raise NvsError("There is no mesh in the project's exports/ yet. Run `nvs export-mesh`.")
        self._files = {plain(file.name): file for file in sorted(files, key=lambda file: -file.stat().st_mtime)}
        offer(self._name, self._files)

    def _follow_exports(self) -> None:
        """List the meshes that are exported meanwhile, and show the chosen one afresh when it is replaced."""
        if self._files:
            self._list_files()
            if (file := self._files.get(self._name.value)) and self._loaded != (file, file.stat().st_mtime_ns):
                self._desk.attempt(self._load)

    def _load(self) -> None:
        if (listed := self._files.get(self._name.value)) is None:
            return
        self._remove()
        self._loaded = (listed, listed.stat().st_mtime_ns)
        file = self._project.own_path(f"exports/{listed.name}")
        from_upright = np.linalg.inv(MESH_FORMATS[file.suffix.lower()].upright)
        to_project = self._project.source_to_project if self._in_source.value else from_upright
        self._mesh = self._scene.add_glb(
            "/mesh",
            as_glb(file),
            scale=self._space.scale,
            wxyz=rotation_to_quaternion(to_project[:3, :3]),
            position=self._space.enter(to_project[:3, 3]),
            cast_shadow=False,
            receive_shadow=False,
        )

    def _remove(self) -> None:
        if self._mesh is not None:
            self._mesh.remove()
        self._mesh = None
