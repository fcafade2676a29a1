"""Any method other than `splat`, at a size that trains in a moment."""

from dataclasses import fields, replace

from nvs.models.fields.samplers import occupancy_grid
from nvs.models.registry import METHODS

_TINY = {"rays": 256, "warm_up_steps": 2, "entries": 1 << 12, "proposal_entries": 1 << 10, "finest": 64, "layers": 2}
_TINY |= {"proposals": (12,), "samples": 8, "coarse": 8, "fine": 8, "frequencies": 3, "shortest_step": 1 / 32}
_TINY |= {"resolutions": (8, 16), "milestones": (0.3,), "density_components": 4, "colour_components": 8}
_TINY |= {"transient_entries": 1 << 12, "planes": 8}


def make_tiny(monkeypatch, name, **settings):
    """For the runs that start on the CPU from now on."""
    kind = METHODS[name]
    small = getattr(kind, "small", lambda self: self)
    tiny = {each.name: _TINY[each.name] for each in fields(kind) if each.name in _TINY} | settings
    monkeypatch.setitem(METHODS, name, type(name, (kind,), {"small": lambda self: replace(small(self), **tiny)}))
    monkeypatch.setattr(occupancy_grid, "SIDE", 32)
    return name
