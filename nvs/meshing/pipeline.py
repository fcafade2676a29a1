"""This is the meshing pipeline, from a trained run to a colored mesh.

1. Render depth maps from the training cameras, correct them by multi-view stereo, and fuse them into a truncated signed
   distance field (TSDF).
2. For the method marching-cubes, replace the TSDF near the surface by a level set of the model's density or SDF.
3. Extract the surface by marching cubes, clean it up, and decimate it.
4. Bake the photos' colors into the vertices or into a texture.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.meshes.mesh import Mesh
from nvs.kernels.cpu.runtime.precompile import precompiling
from nvs.meshing import precompile
from nvs.meshing.cleanup.finishing import SurfaceDetail, finish_surface
from nvs.meshing.cleanup.floaters import in_cavities, in_floaters, with_small_gaps
from nvs.meshing.cleanup.topology import keep_vertices, make_manifold
from nvs.meshing.contours import fit_contours
from nvs.meshing.fusion.depth_maps import DepthMaps
from nvs.meshing.fusion.level_set import apply_level_set, choose_level
from nvs.meshing.fusion.marching_cubes import extract_surface
from nvs.meshing.fusion.render import DepthSource
from nvs.meshing.fusion.tsdf import TsdfVolume, VolumeTooLarge, fuse_tsdf
from nvs.meshing.fusion.watertight import extract_watertight_surface
from nvs.meshing.objects.solid import extract_solid, flatten_base
from nvs.meshing.options import MIN_RESOLUTION, MeshOptions
from nvs.meshing.refinement import refine
from nvs.meshing.texturing.baking import ColorBaker
from nvs.meshing.texturing.source_images import ObjectPhotoSource, PhotoSource, RenderedSource, photos_agree
from nvs.models.base import Model, ScalarField
from nvs.project.runs import Run
from nvs.project.views import View
from nvs.resources import return_freed_memory

_MAX_HOLE_EDGES = 24  # Holes up to this size are filled even if the mesh need not be watertight.
_MIN_CONFIDENCE = 0.29  # One view is enough if it has a plane there, and two if they only bridge a gap.
_FLOATER_TOLERANCE = 1.5  # in voxels: how near a depth map must come to a small component to support it


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """This is a finished surface without colors."""

    vertices: np.ndarray  # float64 [V, 3] in the project frame
    faces: np.ndarray  # int32 [F, 3]; more than the options allow only if its handles and components need them
    confidence: np.ndarray  # float32 [V] from 0 to 1: how well the views bear out each vertex
    resolution: int  # voxels along the longest side of the region that was meshed
    voxel_size: float  # of the smallest
    detail: SurfaceDetail | None  # what decimation took, if the mesh is to be textured
    views: Sequence[View]  # those that it was made from
    level: float | None = None  # of the model's scalar field, if that was meshed


def choose_method(model: Model, options: MeshOptions) -> str:
    """An SDF defines its own surface. A density does not, so fused depth is the safer default there."""
    field = model.scalar_field()
    method = options.method or ("tsdf" if field is None or field.level is None else "marching-cubes")
    if options.level is not None and method != "marching-cubes":
        raise NvsError(f"--level means nothing to --method {method}. Leave it out, or add --method marching-cubes.")
    if method == "marching-cubes" and field is None:
        raise NvsError("This run's model has no density or distance for marching cubes to follow. Use --method tsdf.")
    if options.level is not None and field is not None and field.level is None and options.level <= 0:
        raise NvsError(
            f"--level is a density, so it must be above 0, not {options.level:g}. Leave it out to have one chosen."
        )
    return method


@precompiling(precompile.__name__)
def build_mesh(run: Run, model: Model, options: MeshOptions) -> tuple[Mesh, Reconstruction]:
    """Run the whole pipeline. The mesh is in the project frame."""
    surface, source = reconstruct_run(run, model, options)
    return_freed_memory()
    # Fitting the contours roughens a dense mesh, which shows on a bare object.
    is_bare = options.object is not None and not options.textured
    if isinstance(source, PhotoSource) and surface.level is None and options.faces is not None and not is_bare:
        surface = replace(surface, vertices=fit_contours(surface.vertices, surface.faces, source, options.crop))
    if not options.colored:
        return Mesh(surface.vertices, surface.faces, np.full(surface.vertices.shape, 255, np.uint8)), surface
    if isinstance(source, PhotoSource) and options.object is not None and options.object.has_support:
        source = ObjectPhotoSource(source.views, run.corrections, model, options.crop)
    baker = ColorBaker(surface.vertices, surface.faces, model if options.object is None else None, source)
    mesh = baker.with_texture(options.texture_size, surface.detail) if options.textured else baker.with_vertex_colors()
    return mesh, surface


def reconstruct_run(
    run: Run, model: Model, options: MeshOptions
) -> tuple[Reconstruction, PhotoSource | RenderedSource]:
    """Return a run's surface, and the images to color it from."""
    with_stereo = options.stereo and model.time_range is None  # It needs photos of one moment.
    points = run.project.read_points()[0] if with_stereo else None
    surface = reconstruct(model, run.training_views, options, has_alpha=run.project.has_alpha, points=points)
    views = surface.views
    agree = photos_agree(model, run.corrections)
    return surface, PhotoSource(views, run.corrections) if agree else RenderedSource(views, model)


def reconstruct(
    model: Model,
    views: Sequence[View],
    options: MeshOptions,
    *,
    has_alpha: bool = False,
    points: np.ndarray | None = None,
) -> Reconstruction:
    """Lower the resolution until the volume fits in memory and the surface fits in the faces allowed.

    Decimation keeps every handle and component, and only coarser voxels can close or drop some of those. The last two
    arguments are those of `DepthSource`.
    """
    field = model.scalar_field() if choose_method(model, options) == "marching-cubes" else None
    source, resolution_is_given = DepthSource(model, views, options, has_alpha, points), options.resolution is not None
    # Point clouds are evenly spaced, and the level set and the filling of unseen space need equal voxels.
    may_contract = field is None and options.faces is not None and not options.watertight
    while True:
        try:
            surface = _mesh(source.depth_maps(options, may_contract), field, options)
        except VolumeTooLarge as error:
            if resolution_is_given or error.max_resolution < MIN_RESOLUTION:
                raise
            options = replace(options, resolution=error.max_resolution)
            progress.note(f"The free memory limits the resolution to {error.max_resolution}.")
            continue
        if options.faces is None or len(surface.faces) <= options.faces:
            return surface
        if surface.resolution == MIN_RESOLUTION:
            raise NvsError(f"This scene is too intricate for so few faces. Try --faces {len(surface.faces)}.")
        options = replace(options, resolution=max(MIN_RESOLUTION, surface.resolution // 2))
        progress.note(f"That is too intricate for {options.faces:,} faces. Trying resolution {options.resolution}.")


def _mesh(depth_maps: DepthMaps, field: ScalarField | None, options: MeshOptions) -> Reconstruction:
    """Mesh the fused depth, or a level set of the model's `field` within a narrow band about that."""
    volume = fuse_tsdf(depth_maps)
    if field is None:
        return _extract_clean_surface(volume, depth_maps, options, refined=True)
    with progress.task("Comparing levels with depth"):
        level = choose_level(field, depth_maps, volume.truncation, options.level)
    apply_level_set(volume, field, level, depth_maps)
    return replace(_extract_clean_surface(volume, depth_maps, options, refined=False), level=level.value)


def _extract_clean_surface(
    volume: TsdfVolume, depth_maps: DepthMaps, options: MeshOptions, refined: bool
) -> Reconstruction:
    """Run marching cubes, trim the result to what the cameras saw, make it manifold, and decimate it."""
    grid, region = depth_maps.grid, depth_maps.region
    solid = options.object if options.watertight else None
    if solid is not None:
        vertices, faces = extract_solid(volume, depth_maps, solid)
    elif options.watertight:
        vertices, faces = extract_watertight_surface(volume, depth_maps)
    else:
        vertices, faces = extract_surface(volume)
    vertices = grid.from_voxels(vertices)
    with progress.task("Cleaning the surface"):
        keep = ~in_cavities(vertices, faces, np.array([depth_map.camera.position for depth_map in depth_maps.maps]))
        if not options.watertight:
            keep &= region.contains(grid.to_world(vertices))
            keep &= with_small_gaps(faces, depth_maps.confidence(vertices, volume.truncation) > _MIN_CONFIDENCE)
        vertices, faces = keep_vertices(vertices, faces, keep)
        depth_maps.check_not_empty(faces)
        vertices, faces = make_manifold(vertices, faces, np.inf if options.watertight else _MAX_HOLE_EDGES)
        floating = in_floaters(vertices, faces, lambda points: depth_maps.votes(points, _FLOATER_TOLERANCE)[0])
        vertices, faces = keep_vertices(vertices, faces, ~floating)
        depth_maps.check_not_empty(faces)
    if depth_maps.matcher is not None and refined:
        vertices = refine(vertices, faces, depth_maps, depth_maps.matcher)
    cameras = [view.camera for view in depth_maps.views]
    vertices, faces, detail = finish_surface(grid.to_world(vertices), faces, grid.voxel_size, cameras, options)
    if region.crop.box is not None and not options.watertight:  # Refinement and smoothing move the border a little.
        vertices = region.crop.box.clamp(vertices)
    if solid is not None:
        vertices = flatten_base(vertices, solid, grid.voxel_size)
    confidence = depth_maps.confidence(grid.to_grid(vertices), volume.truncation)
    return Reconstruction(vertices, faces, confidence, grid.resolution, grid.voxel_size, detail, depth_maps.views)
