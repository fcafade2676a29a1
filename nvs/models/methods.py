"""The table of methods. A new method is one more entry here."""

from typing import Any

from nvs.errors import NvsError
from nvs.formats.records import record_from_json
from nvs.models.fields.method import Field
from nvs.models.fields.published.barf import Barf
from nvs.models.fields.published.d_nerf import DNerf
from nvs.models.fields.published.instant_ngp import InstantNgp
from nvs.models.fields.published.mip_nerf import MipNerf
from nvs.models.fields.published.mip_nerf_360 import MipNerf360
from nvs.models.fields.published.nerf import Nerf
from nvs.models.fields.published.nerf_w import NerfW
from nvs.models.fields.published.nerfacto import Nerfacto
from nvs.models.fields.published.neus import Neus
from nvs.models.fields.published.plenoxels import Plenoxels
from nvs.models.fields.published.tensorf import Tensorf, TensorfCp
from nvs.models.fields.published.zip_nerf import ZipNerf
from nvs.models.image_based.mpi import Mpi
from nvs.models.image_based.warp import Warp
from nvs.models.learning import Method
from nvs.models.splats.method import Splat

_ALL: tuple[type[Method], ...] = (
    Splat,
    Field,
    Nerf,
    MipNerf,
    MipNerf360,
    InstantNgp,
    Nerfacto,
    ZipNerf,
    Plenoxels,
    Tensorf,
    TensorfCp,
    NerfW,
    Barf,
    DNerf,
    Neus,
    Warp,
    Mpi,
)
METHODS: dict[str, type[Method]] = {method.name: method for method in _ALL}


def make_method(name: str, settings: dict[str, Any] | None = None) -> Method:
    if name not in METHODS:
        raise NvsError(f"There is no method called '{name}'. Choose from: {', '.join(METHODS)}.")
    try:
        return record_from_json(METHODS[name], settings or {})
    except TypeError as error:
        raise NvsError(f"These are not settings of the method '{name}': {error}.") from error
