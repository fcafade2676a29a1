"""How many splats the device has room to train."""

from nvs.models.learning import TrainingSet
from nvs.resources import free_memory

# At the peak; docs/scaling.md has the sums.
_BYTES_A_SPLAT = 1800
_BYTES_A_PIXEL = 200
_SHARE = 0.8  # of what is free
FEWEST_SPLATS = 1000  # fewer would save nothing worth having


def affordable_splats(data: TrainingSet, held: int = 0) -> int:
    """`held` is the bytes that the model and its moments take already."""
    pixels = max(view.camera.width * view.camera.height for view in data.photos.views)
    room = _SHARE * (free_memory(data.device) + held) - data.photos.limit - _BYTES_A_PIXEL * pixels
    return max(FEWEST_SPLATS, int(room / _BYTES_A_SPLAT))
