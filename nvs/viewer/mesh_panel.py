"""The project's exported meshes, which the browser draws itself."""

from pathlib import Path

import numpy as np
import viser

from nvs.errors import NvsError
from nvs.geometry.poses import rotation_to_quaternion
from nvs.project.directory import Project
from nvs.viewer.desk import Desk, plain
from nvs.viewer.mesh_files import UPRIGHT, as_glb, is_mesh
from nvs.viewer.space import Space


class MeshPanel:
    def __init__(self, server: viser.ViserServer, desk: Desk, space: Space, project: Project) -> None:
        self._scene, self._space, self._project = server.scene, space, project
        self._files: dict[str, Path] = {}
        self._mesh: viser.GlbHandle | None = None
        self._name = server.gui.add_dropdown("File", [""], visible=False)
        self._in_source = server.gui.add_checkbox(
            "Source frame", False, visible=False, hint="The file was exported with --frame source."
        )
        self._name.on_update(desk.will(lambda _: self._load()))
        self._in_source.on_update(desk.will(lambda _: self._load()))

    def show(self, shown: bool) -> None:
        """Starting with the newest, and looking again each time, since meshes can be exported meanwhile."""
        self._remove()
        self._name.visible = self._in_source.visible = False
        if not shown:
            return
        files = list(filter(is_mesh, self._project.exports_folder.glob("[!.]*")))
        files.sort(key=lambda file: -file.stat().st_mtime)
        if not files:
            raise NvsError("There is no mesh in the project's exports/ yet. Run `nvs export-mesh`.")
        self._files = {plain(file.name): file for file in files}
        self._name.options = tuple(self._files)
        self._name.value = plain(files[0].name)
        self._name.visible = self._in_source.visible = True
        self._load()

    def _load(self) -> None:
        self._remove()
        file = self._project.own_path(f"exports/{self._files[self._name.value].name}")
        from_upright = np.linalg.inv(UPRIGHT[file.suffix.lower()])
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
