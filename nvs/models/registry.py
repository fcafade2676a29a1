"""The registry of methods, by name. A new method is one more entry here."""

from typing import Any

from nvs.errors import NvsError
from nvs.formats.typed_json import dataclass_from_json
from nvs.models.feed_forward.ibrnet.method import IBRNet
from nvs.models.feed_forward.pixelnerf import PixelNerf
from nvs.models.feed_forward.srt import Srt
from nvs.models.feed_forward.stereo_magnification import StereoMagnification
from nvs.models.fields.methods.barf import Barf
from nvs.models.fields.methods.d_nerf import DNerf
from nvs.models.fields.methods.field import Field
from nvs.models.fields.methods.instant_ngp import InstantNgp
from nvs.models.fields.methods.mip_nerf import MipNerf
from nvs.models.fields.methods.mip_nerf_360 import MipNerf360
from nvs.models.fields.methods.nerf import Nerf
from nvs.models.fields.methods.nerf_w import NerfW
from nvs.models.fields.methods.nerfacto import Nerfacto
from nvs.models.fields.methods.neus import Neus
from nvs.models.fields.methods.plenoxels import Plenoxels
from nvs.models.fields.methods.tensorf import Tensorf, TensorfCp
from nvs.models.fields.methods.zip_nerf import ZipNerf
from nvs.models.image_based.light_field import LightField
from nvs.models.image_based.lumigraph import Lumigraph
from nvs.models.image_based.mpi import Mpi
from nvs.models.image_based.warp import Warp
from nvs.models.method import Method
from nvs.models.settings import renames
from nvs.models.splats.method import Splat

_PUBLISHED = Nerf, MipNerf, MipNerf360, InstantNgp, Nerfacto, ZipNerf, Plenoxels, Tensorf, TensorfCp
_SPECIAL_CASES = NerfW, Barf, DNerf, Neus
_IMAGE_BASED = Warp, LightField, Lumigraph, Mpi
_FEED_FORWARD = IBRNet, StereoMagnification, PixelNerf, Srt
_ALL: tuple[type[Method], ...] = Splat, Field, *_PUBLISHED, *_SPECIAL_CASES, *_IMAGE_BASED, *_FEED_FORWARD
METHODS: dict[str, type[Method]] = {method.name: method for method in _ALL}


def make_method(name: str, settings: dict[str, Any] | None = None, *, for_new_run: bool = False) -> Method:
    """`settings` are those of a run's config.json, which may have the names of an earlier version."""
    if name not in METHODS:
        raise NvsError(f"There is no method called '{name}'. Choose from: {', '.join(METHODS)}.")
    new_names = renames(METHODS[name], "renamed_settings")
    migrated = {new: value for old, value in (settings or {}).items() if (new := new_names.get(old, old)) is not None}
    added = METHODS[name].added_settings | ({} if for_new_run else METHODS[name].earlier_schedule)
    try:
        return dataclass_from_json(METHODS[name], added | migrated if settings else {})
    except (TypeError, ValueError) as error:
        raise NvsError(f"These are not settings of the method '{name}': {error}.") from error
