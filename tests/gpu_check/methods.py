"""Each method on a real GPU, at the size that it gets by default, on a tiny generated scene."""

import tempfile
from pathlib import Path

import nvs
from nvs.models.registry import METHODS
from nvs.synthetic.still_life import photo_cameras, still_life
from tests.support.exact_project import write_scene_project
from tests.support.scenes import cards, facing_cameras
from tests.support.tiny import FEED_FORWARD

_STEPS = 60
_ALIKE = 0.3  # dB; an MLP's products may be bfloat16 on one device and float32 on the other


def check_method(device, name):
    with tempfile.TemporaryDirectory() as folder:
        if name in ("mpi", "light-field"):  # which need photos that face one way
            project = write_scene_project(Path(folder, "project"), cards(0.05), facing_cameras(9, 32), False)
        else:
            project = write_scene_project(
                Path(folder, "project"), still_life(backdrop=False), photo_cameras(8, (32, 24)), True
            )

        def score(steps):
            options = {"method": name, "steps": steps, "device": str(device)}
            if name in FEED_FORWARD:  # It learns in pretraining, and is then tuned for a few steps.
                weights = nvs.pretrain([project], output=Path(folder, f"{steps}.safetensors"), **options).weights
                # Some of these copy a source photo to its own pose without having learnt anything.
                options |= {"weights": weights, "steps": steps // 10, "holdout": 4}
            run = nvs.train(project=project, **options)
            return run, nvs.eval(project=project, device=str(device)).psnr

        untrained = score(0)[1] if METHODS[name].traits.takes_steps else 0
        run, psnr = score(_STEPS)
        on_cpu = nvs.eval(project=project, device="cpu").psnr
        print(f"  {run.steps} steps in {run.seconds:.1f} s, {psnr:.2f} dB; drawn by the CPU, {on_cpu:.2f} dB")
        assert psnr > untrained + 0.5, f"it has not learned: it began at {untrained:.2f} dB"
        assert abs(psnr - on_cpu) < _ALIKE, "the CPU draws this differently"
        channel = "rgb" if name in FEED_FORWARD else "normal"
        nvs.render(project=project, frames=1, channel=channel, output=Path(folder, "frames"), device=str(device))
