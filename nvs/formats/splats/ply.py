"""The .ply of 3D Gaussian splatting: one vertex a splat, with logarithms of scales and a logit of opacity."""

from dataclasses import replace
from typing import BinaryIO

import numpy as np

from nvs.formats.malformed import MalformedError
from nvs.formats.ply import Header, colour_names, columns, plain_colours, read_header, read_vertices
from nvs.formats.splats.notes import Notes, is_unmoved, landmark_lines, read_setting, setting_lines, upright_rotation
from nvs.formats.splats.ply_comments import ANTIALIASED, read_comments
from nvs.formats.splats.values import TERMS, Splats, constant_harmonics, logits


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


_COLOUR, _SCALE, _ROTATION = _numbered("f_dc", 3), _numbered("scale", 3), _numbered("rot", 4)
_NORMAL = ["nx", "ny", "nz"]  # zeros, which no renderer reads
_USUAL = [*"xyz", *_NORMAL, *_COLOUR, *_numbered("f_rest", 45), "opacity", *_SCALE, *_ROTATION]
_FILTER = "filter_3D"
# Variants that only their own code can draw, by a property that gives each away.
_OTHER_MODELS = {
    "f_anchor_feat_0": "the anchors of Scaffold-GS, which need its networks to become splats",
    "trbf_center": "Spacetime Gaussians, which move in time",
    "scale_t": "4D Gaussians, which move in time",
}


def write_ply(file: BinaryIO, splats: Splats, notes: Notes) -> None:
    """Always the usual 62 floats, since some readers take no other layout.

    The comments come last, because the reference viewer, SIBR, takes the count from the third line.
    """
    comments = [*ANTIALIASED] * notes.antialiased + setting_lines(notes.setting)
    comments += landmark_lines(splats) if notes.setting else []
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(splats)}"]
    header += [*(f"property float {name}" for name in _USUAL), *(f"comment {line}" for line in comments)]
    terms = splats.with_all_terms().harmonics
    parts = [splats.positions, np.zeros((len(splats), 3)), terms[:, 0], *terms[:, 1:].transpose(2, 0, 1)]
    parts += [splats.opacity_logits[:, None], splats.log_scales, splats.unit_quaternions]
    file.write("\n".join([*header, "end_header\n"]).encode())
    file.write(np.concatenate(parts, axis=1, dtype="<f4").tobytes())


def read_ply(file: BinaryIO, size: int) -> tuple[Splats, Notes]:
    header = read_header(file)
    names, comments = header.vertex.properties, read_comments(header.comments)
    colour, rest = _check_properties(header)
    vertices = read_vertices(file, header, size)

    is_flat = _SCALE[2] not in names or comments.render_mode == "2dgs"  # the discs of 2D Gaussian splatting
    log_scales = columns(vertices, _SCALE[:2] if is_flat else _SCALE)
    if is_flat:
        log_scales = np.column_stack([log_scales, log_scales.min(1) - 7])
    higher = columns(vertices, rest).reshape(len(vertices), 3, len(rest) // 3).transpose(0, 2, 1)
    has_harmonics = colour == _COLOUR
    first = columns(vertices, colour)[:, None] if has_harmonics else constant_harmonics(plain_colours(vertices, colour))
    splats = Splats(
        columns(vertices, "xyz", np.float64),
        log_scales.clip(min=-40),  # a flat splat may have minus infinity
        columns(vertices, _ROTATION),
        columns(vertices, ["opacity"])[:, 0],
        np.concatenate([first, higher[:, : TERMS[-1] - 1]], axis=1),
    )
    if _FILTER in names:
        splats = _smoothed(splats, columns(vertices, [_FILTER], np.float64))

    # Plain colours beside harmonics repeat them for viewers of point clouds.
    known = {*_USUAL, *rest, *colour_names(header.vertex), _FILTER}
    unused = [f"the property {name[:40]!r}" for name in names if name not in known]
    unused += [
        f"the element {name[:40]!r}" for name, each in header.elements.items() if name != "vertex" and each.count
    ]
    unused += [f"the comment {line[:60]!r}" for line in comments.unknown]
    unused += ["the harmonics of degree 4"] * (higher.shape[1] >= TERMS[-1])
    setting = read_setting(header.comments)
    is_stale = setting is not None and not is_unmoved(splats, setting, header.comments, list(names) == _USUAL)
    upright = None if comments.up is None else upright_rotation(comments.up)
    antialiased = comments.render_mode == "mip"
    return splats, Notes(antialiased, setting, is_stale, upright, comments.from_nerfstudio, tuple(unused))


def _check_properties(header: Header) -> tuple[list[str], list[str]]:
    """The names of the three properties that hold the colour, and of those that hold the higher harmonics."""
    names = header.vertex.properties
    if "chunk" in header.elements or "codebook_centers" in header.elements:
        raise MalformedError(
            "it is a compressed PLY, and nvs reads only plain ones",
            "Export it without compression, or convert SuperSplat's kind with `splat-transform FILE plain.ply`.",
        )
    if model := next((what for name, what in _OTHER_MODELS.items() if name in names), None):
        raise MalformedError(f"it holds {model}", "Export plain splats from the program that made it.")
    colour = _COLOUR if names.keys() >= set(_COLOUR) else list(colour_names(header.vertex)) or _COLOUR
    shape = ["opacity", *_SCALE[:2], *_ROTATION]
    if missing := [name for name in [*"xyz", *shape, *colour] if name not in names]:
        if names.keys().isdisjoint(shape[1:]):
            cause = "it holds a mesh or plain points, not splats: its vertices have no sizes or rotations"
            raise MalformedError(cause, "Give the file of trained splats.")
        raise MalformedError(f"its splats have no {', '.join(missing)}")
    rest = _numbered("f_rest", sum(name.startswith("f_rest_") for name in names))
    if len(rest) not in [3 * (terms - 1) for terms in (*TERMS, 25)] or not names.keys() >= set(rest):
        raise MalformedError(f'its {len(rest)} "f_rest" properties are not the harmonics of any degree')
    for name in [*shape, *_SCALE, *_COLOUR, *rest]:
        if not names.get(name, "f").startswith("f"):
            raise MalformedError(f'its "{name}" is not a float, and nvs cannot tell how it was quantised')
    return colour, rest


def _smoothed(splats: Splats, widths: np.ndarray) -> Splats:
    """Apply the 3D smoothing filter of Mip-Splatting (Yu et al. 2024), whose standard deviations are `widths` [N, 1].

    Each splat is convolved with an isotropic Gaussian, and fades as much as its volume grows.
    """
    log_scales = (np.logaddexp(2 * splats.log_scales, np.log(widths**2)) / 2).astype(np.float32)
    opacities = splats.opacities * np.exp((splats.log_scales - log_scales).sum(1))
    return replace(splats, log_scales=log_scales, opacity_logits=logits(opacities))
