"""These are the settings that turn on every geometry loss, as docs/training.md gives them."""

_SPLAT = {"geometry_loss_every": 1, "normal_weight": 0.05, "ncc_weight": 0.5}
_FIELD = {"normal_weight": 5e-4, "ncc_weight": 5e-3, "dense_depth": True, "depth_weight": 0.1, "depth_until": 1.0}


def geometry_losses(method):
    return {"splat": _SPLAT, "mpi": {}}.get(method, _FIELD)
