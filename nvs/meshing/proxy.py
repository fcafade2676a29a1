"""This module gives an image-based method its proxy mesh: one that the project has exported, or one from stereo.

Either must come only from photos that the method may see. An export tells which those were, by a digest in its header.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nvs import progress
from nvs.errors import NvsError, OutOfMemory
from nvs.formats.meshes.io import MESH_FORMATS, read_from_project, read_header
from nvs.formats.meshes.mesh import Mesh
from nvs.geometry.poses import transform_points
from nvs.meshing.options import MeshOptions
from nvs.models.base import Model
from nvs.project.directory import Project
from nvs.project.runs import Run, list_runs
from nvs.project.views import View

_MAX_FACES = 300_000


def with_photos_digest(mesh: Mesh, run: Run) -> Mesh:
    """Mark an upright export of the whole scene with the photos that it was made from, so that it can be a proxy."""
    if not run.matches_images:
        return mesh
    return replace(mesh, metadata=mesh.metadata | {"photos_digest": _photos_digest(run.project, run.training_views)})


@dataclass(frozen=True)
class ProjectMesher:
    """This is the `Mesher` of a project's `TrainingSet`."""

    project: Project

    def exported(self, views: Sequence[View]) -> tuple[np.ndarray, np.ndarray] | None:
        names, allowed = {view.name for view in views}, [_photos_digest(self.project, views)]
        for run in list_runs(self.project):
            with suppress(NvsError):  # Another run's damage is no reason to stop.
                used = run.training_views  # A few chosen sources show too little of the scene for other photos.
                if run.config.sources is None and all(view.name in names for view in used):
                    allowed.append(_photos_digest(self.project, used))
        files = [
            self.project.own_path(f"exports/{file.name}")
            for file in sorted(self.project.exports_folder.glob("[!.]*"))
            if file.suffix.lower() in MESH_FORMATS and file.is_file()
        ]
        for file in sorted(files, key=lambda file: -file.stat().st_mtime):
            if any(digest.encode() in read_header(file) for digest in allowed):
                progress.note(f"The photos are blended over {file}. --set use_export=false has stereo make a mesh.")
                return _read_in_project_frame(file)
        if files:
            progress.note("No mesh in exports/ is of the whole scene and from these photos alone, so stereo makes one.")
        return None

    def reconstructed(self, model: Model, views: Sequence[View], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # These would slow the start of every other method's training.
        from nvs.meshing.fusion.tsdf import VolumeTooLarge
        from nvs.meshing.pipeline import reconstruct

        options = MeshOptions(faces=_MAX_FACES)
        try:
            surface = reconstruct(model, views, options, has_alpha=self.project.has_alpha, points=points)
        except (OutOfMemory, VolumeTooLarge):
            raise
        except NvsError:
            progress.note("Stereo finds no surface in these photos, so they are blended over rough depth maps.")
            return np.empty((0, 3)), np.empty((0, 3), np.int32)
        return surface.vertices, surface.faces


def _photos_digest(project: Project, views: Sequence[View]) -> str:
    facts = project.cameras_digest, project.source_digest, [view.name for view in views]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _read_in_project_frame(file: Path) -> tuple[np.ndarray, np.ndarray]:
    import trimesh  # Training runs without it, unless there is a mesh to read.

    stated = read_from_project(file)  # It is there if the file is in metres.
    to_project = np.linalg.inv(MESH_FORMATS[file.suffix.lower()].upright if stated is None else stated)
    try:
        mesh = trimesh.load_mesh(file, process=False, skip_materials=True)
        if not (len(mesh.faces) and np.isfinite(mesh.triangles).all()):
            raise ValueError("it has no faces, or is not finite")
    except (OSError, MemoryError):
        raise
    except Exception as error:  # trimesh's parsers raise errors of every kind
        raise NvsError(f"{file} is damaged. Run `nvs export-mesh` again, or add --set use_export=false.") from error
    return transform_points(to_project, np.asarray(mesh.vertices)), np.asarray(mesh.faces, np.int32)
