"""What a step of splat training asks of a GPU when it is not replayed, counted on the mock of CUDA. Prints JSON."""

import json
import tempfile
from pathlib import Path

from nvs.models.registry import make_method
from nvs.training.loop import plan_batch, take_steps
from tests.kernels.gpu.mock_cuda import CUDA, mock_cuda
from tests.kernels.gpu.scenarios import training_set
from tests.support.small_project import small_project


def count(root, number):
    with mock_cuda() as log:
        data = training_set(root, CUDA)
        trainer = make_method("splat").updated({"densify_rounds": 0}).start(data, 0, None)
        for _ in range(2):  # The first time reads the photo and counts the pairs.
            log.clear()
            take_steps(trainer, plan_batch(0, number, 0.9, len(data.photos)))
    others = sum(name.startswith("aten.") for name in log.launches)
    return {"Triton launches": len(log.launches) - others, "torch operations": others, "waits": len(log.waits)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        project = small_project(Path(folder), alpha=False, count=8, size=(48, 36))
        print(json.dumps({"colour": count(project, 101), "with geometry": count(project, 100)}))
