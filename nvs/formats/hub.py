"""This module finds a pretrained network's weights, in a folder or on the model hub."""

from importlib.util import find_spec
from pathlib import Path

from nvs import progress
from nvs.errors import NvsError

WEIGHTS_FILE = "model.safetensors"


def missing_extra(extra: str, option: str | None = None) -> NvsError:
    return NvsError(
        f"{option or f'--{extra}'} needs packages that are optional. "
        f"Install nvs with its extra, as in `pip install '.[{extra}]'`."
    )


def locate_weights(weights: str | Path, extra: str, network: str, option: str | None = None) -> Path:
    """Return the file that an `option`, by default --EXTRA-weights, names: a file, a folder, or a model on the hub."""
    if Path(weights).exists():
        return Path(weights, WEIGHTS_FILE) if Path(weights).is_dir() else Path(weights)
    if find_spec("huggingface_hub") is None:
        raise missing_extra(extra, option)
    from huggingface_hub import hf_hub_download

    try:
        with progress.task(f"Getting {weights}"):
            return Path(hf_hub_download(str(weights), WEIGHTS_FILE))
    except Exception as error:  # the hub's client raises those of its HTTP library too, which share no base
        raise NvsError(
            f"'{weights}' is no folder here, and the model hub did not give it ({type(error).__name__}). Check the "
            f"name and the network, or give {option or f'--{extra}-weights'} a folder that holds {network}'s "
            f"{WEIGHTS_FILE}."
        ) from error
