"""Any method other than `splat`, at a size that trains in a moment."""

from dataclasses import fields, replace

from nvs.models.feed_forward.method import FeedForwardMethod
from nvs.models.fields.samplers import occupancy_grid
from nvs.models.registry import METHODS

FEED_FORWARD = [name for name, kind in METHODS.items() if issubclass(kind, FeedForwardMethod)]

_TINY = {"num_rays": 256, "warmup_steps": 2, "table_size": 1 << 12, "proposal_table_size": 1 << 10, "max_res": 64}
_TINY |= {"proposal_samples": (12,), "num_samples": 8, "coarse_samples": 8, "fine_samples": 8, "min_step": 1 / 32}
_TINY |= {"resolutions": (8, 16), "milestones": (0.3,), "density_components": 4, "color_components": 8}
_TINY |= {"layers": 2, "frequencies": 3, "transient_table_size": 1 << 12, "rays_per_batch": 256, "num_planes": 8}


def make_tiny(monkeypatch, name, **settings):
    """For the runs that start on the CPU from now on."""
    kind = METHODS[name]
    tiny = {each.name: _TINY[each.name] for each in fields(kind) if each.name in _TINY}
    if getattr(kind, "max_res", None) is None:  # It follows the size of a pixel.
        tiny.pop("max_res", None)

    def small(self):
        return replace(kind.small(self) or self, **tiny | settings)

    monkeypatch.setitem(METHODS, name, type(name, (kind,), {"small": small}))
    monkeypatch.setattr(occupancy_grid, "SIDE", 32)
    return name
