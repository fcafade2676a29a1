"""The method `field` is a hash grid that is damped by pixel footprints, with small MLPs and a sampler to suit.

It takes its encoding and marching from Instant-NGP (Müller et al. 2022), and its scene contraction, proposals and
distortion loss from mip-NeRF 360 (Barron et al. 2022). Its base classes serve all methods whose encoding is a grid.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import ClassVar, cast

import torch
from torch import nn

from nvs.models.base import Model
from nvs.models.fields.color import DeferredColor, ViewDependentColor
from nvs.models.fields.density import DensityField, TruncExp
from nvs.models.fields.encodings.hash_grid import TABLE_SIZES, HashEncoding
from nvs.models.fields.encodings.sample_encoders import PointEncoder, SampleEncoder
from nvs.models.fields.fused_model import FusedModel
from nvs.models.fields.fused_trainer import FusedTrainer
from nvs.models.fields.losses import InterlevelLoss
from nvs.models.fields.methods.base import BLUR_SETTINGS, FieldMethod
from nvs.models.fields.model import FieldModel, FieldParts
from nvs.models.fields.networks import FusedMlp, Mlp, make_mlp
from nvs.models.fields.samplers.base import Sampler, default_spacing
from nvs.models.fields.samplers.occupancy_grid import MarchingConfig, OccupancySampler
from nvs.models.fields.samplers.proposal import ProposalConfig, ProposalSampler
from nvs.models.fields.scene_box import SceneBox, SceneInfo
from nvs.models.fields.space_warps import default_warp, scale_at_center
from nvs.models.method import TrainingSet
from nvs.models.optimizer import ParamGroup
from nvs.models.settings import setting

MARCHING_SETTINGS = tuple(each.name for each in fields(MarchingConfig))
PROPOSAL_SETTINGS = tuple(each.name for each in fields(ProposalConfig))
PROPOSAL_SETTINGS += "proposal_table_size", "proposal_max_res", "init_density"


@dataclass(frozen=True)
class GridMethod(FieldMethod, ProposalConfig, MarchingConfig):
    """A method that always samples by proposals lists `MARCHING_SETTINGS` as unused."""

    # In most methods only the proposal grid is damped by footprints, so the blur goes with it.
    unused_in_marching: ClassVar[tuple[str, ...]] = PROPOSAL_SETTINGS + BLUR_SETTINGS

    mlp_lr: float = setting(0.005, "[0, 1]", "The learning rate of the networks.")
    weight_decay: float = setting(0.0, "[0, 1]", "Weight decay on the grid entries that a step touches.")
    init_density: float = setting(0.5, "[1e-3, 1000]", "The density before training, with proposals.", fixed=True)
    proposal_table_size: int = setting(1 << 16, TABLE_SIZES, "Entries in a level of the proposal grid.", fixed=True)
    proposal_max_res: int = setting(256, "[16, 16384]", "The resolution of that grid's finest level.", fixed=True)

    def param_groups(self, model: nn.Module) -> list[ParamGroup]:
        """The networks form one group. The rest are large tables, of which a step touches few rows."""
        mlps = [(path, module) for path, module in model.named_modules() if isinstance(module, FusedMlp | Mlp)]
        networks = [name for path, mlp in mlps for name, _ in mlp.named_parameters(path)]
        tables = [name for name, _ in model.named_parameters() if name not in networks]
        return [ParamGroup(tables, self.lr, self.weight_decay, sparse=True), ParamGroup(networks, self.mlp_lr)]

    def ignored_settings(self, model: Model) -> dict[str, str]:
        if isinstance(cast(FieldModel, model).sampler, ProposalSampler):
            ignored = dict.fromkeys(MARCHING_SETTINGS, "this capture is sampled by proposals")
        else:
            ignored = dict.fromkeys(self.unused_in_marching, "this capture is an object, which is sampled by marching")
        return super().ignored_settings(model) | ignored

    def default_sampler(self, scene: SceneInfo, generator: torch.Generator) -> tuple[Sampler, float]:
        """Return marching for an object and otherwise proposals, with the initial density in the cube's units."""
        if not scene.box.bounded:
            return self.proposal_sampler(scene.box, generator), self.init_density
        if scene.hull is None:
            raise ValueError("the hull is missing")
        sampler = OccupancySampler(self, scene.box, scene.hull)
        return sampler, 2 * self.init_alpha / sampler.step

    def proposal_sampler(
        self, box: SceneBox, generator: torch.Generator, interlevel: InterlevelLoss | None = None
    ) -> ProposalSampler:
        grid = HashEncoding(4, 16, self.proposal_max_res, self.proposal_table_size, generator)
        head, activation = FusedMlp((grid.width, 16, 16), 1, generator), TruncExp(math.log(self.init_density))
        proposal = DensityField(PointEncoder(default_warp(box)), grid, head, activation)
        return ProposalSampler(self, default_spacing(box), proposal, interlevel)


@dataclass(frozen=True)
class HashGridMethod(GridMethod):
    levels: int = setting(8, "[2, 16]", "Levels of the hash grid, each with 4 features.", fixed=True)
    table_size: int = setting(1 << 19, TABLE_SIZES, "Entries in a level, at most.", fixed=True)
    min_res: int = setting(16, "[1, 2048]", "The resolution of the coarsest level.", fixed=True)
    max_res: int | None = setting(None, "[2, 16384]", "The finest resolution; if none, it is automatic.", fixed=True)
    cells_per_pixel: float = setting(1.5, "(0, 16]", "Finest cells to a pixel, at the typical distance.", fixed=True)
    density_width: int = setting(64, "[1, 1024]", "The width of the density network's hidden layer.", fixed=True)
    num_features: int = setting(16, "[1, 1024]", "Features that it passes to the colour network.", fixed=True)
    color_widths: tuple[int, ...] = setting((64, 64), "[1, 1024]", "The colour network's hidden layers.", fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_res and self.max_res < self.min_res:
            raise ValueError("max_res must be at least min_res")

    def ignored_settings(self, model: Model) -> dict[str, str]:
        return super().ignored_settings(model) | ({"cells_per_pixel": "max_res is set"} if self.max_res else {})

    def hash_encoding(self, box: SceneBox, generator: torch.Generator) -> HashEncoding:
        pixel = box.footprint * scale_at_center(default_warp(box))
        max_res = self.max_res or min(max(round(self.cells_per_pixel / pixel), 4 * self.min_res), 8192)
        return HashEncoding(self.levels, self.min_res, max_res, self.table_size, generator)

    def hash_field(
        self, box: SceneBox, encoder: SampleEncoder, sampler: Sampler, init_density: float, generator: torch.Generator
    ) -> FieldParts:
        """Return Instant-NGP's field: a hash encoding, a density network and a colour network (Müller et al. 2022)."""
        grid = self.hash_encoding(box, generator)
        head = make_mlp(grid.width, (self.density_width,), self.num_features, generator)
        density = DensityField(encoder, grid, head, TruncExp(math.log(init_density)))
        return FieldParts(density, ViewDependentColor.with_sh(self.num_features, self.color_widths, generator), sampler)


@dataclass(frozen=True)
class DampedHashGridMethod(HashGridMethod):
    """This damps the field's own grid by the pixels' footprints, with either sampler."""

    unused_in_marching = PROPOSAL_SETTINGS

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        encoder = PointEncoder(default_warp(scene.box))
        return self.hash_field(scene.box, encoder, *self.default_sampler(scene, generator), generator)


@dataclass(frozen=True)
class Field(DampedHashGridMethod):
    name = "field"
    purpose = "a neural field that is quick to train; for a continuous density"
    model_class = FusedModel
    trainer_class = FusedTrainer
    added_settings: ClassVar[dict[str, float]] = {"deferred_shading": False, "rmsprop": False}

    deferred_shading: bool = setting(
        True, None, "Whether colour is computed for each ray, not each sample.", fixed=True
    )
    backward_share: float = setting(0.3, "(0, 100]", "Draws for the backward pass, over the number of samples.")
    rmsprop: bool = setting(True, None, "Whether the hash tables are trained by RMSProp, not by Adam.")
    lr: float = 0.05
    mlp_lr: float = 0.004
    lr_decay_from: float = 0.6
    depth_weight: float = 0.06
    min_res: int = 32
    cells_per_pixel: float = 1.1
    proposal_samples: tuple[int, ...] = (32, 16)
    proposal_period: int = 2
    step_in_pixels: float = 2.0
    min_weight: float = 7e-3

    def default_gpu_steps(self, data: TrainingSet) -> int:
        """A GPU's steps have about 30,000 rays, so this draws each useful pixel about four times."""
        return int(round(min(max(data.useful_pixels() / 8000, 5000), 30_000), -2))

    def param_groups(self, model: nn.Module) -> list[ParamGroup]:
        tables, networks = super().param_groups(model)
        hashed = [f"{path}.table" for path, module in model.named_modules() if isinstance(module, HashEncoding)]
        others = [name for name in tables.names if name not in hashed]  # A subclass may have some.
        return [replace(tables, names=hashed, rmsprop=self.rmsprop), replace(tables, names=others), networks]

    def ignored_settings(self, model: Model) -> dict[str, str]:
        reason = "all samples are trained on, unless shading is deferred and the networks have sizes that can be fused"
        return super().ignored_settings(model) | (
            {} if cast(FusedModel, model).is_fused else {"backward_share": reason}
        )

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        parts = super().compose(scene, generator)
        if not self.deferred_shading:
            return parts
        if isinstance(parts.sampler, ProposalSampler):
            # Jitter lets training do with few proposal samples, but in a picture they leave stripes on thin things.
            parts.sampler.render_scale = 2
        return parts._replace(color=DeferredColor(self.num_features, self.color_widths, generator))
