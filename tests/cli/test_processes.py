"""What only a process of its own shows: imports, signals and the environment."""

import json
import os
import signal
from pathlib import Path

import pytest

import nvs
from tests.cli.running import invoke, run_python, start_python, suggested

AFTER_MAIN = """
import os, sys
from nvs_cli.main import main
try:
    main()
finally:
    print(sorted({"torch", "numpy", "numba", "cv2"} & set(sys.modules)), os.environ["OMP_WAIT_POLICY"])
"""

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["pycolmap", "av", "triton", "trimesh", "skimage"]))
from nvs_cli.main import app
for command in ("train --steps 3 --holdout 6", "eval", "render --path test -o out", "render --frames 2 -o orbit"):
    assert not app(command.split(), standalone_mode=False), command
assert not app("pretrain nvs-project --method stereo-magnification --steps 1 -o w".split(), standalone_mode=False)
"""


@pytest.mark.parametrize(("arguments", "policy"), [(["--help"], None), (["train", "-h"], "ACTIVE")])
def test_help_loads_nothing_heavy_and_threads_sleep_unless_told(arguments, policy):
    out, _ = run_python("-c", AFTER_MAIN, *arguments, OMP_WAIT_POLICY=policy)
    assert out.startswith("Usage: nvs")
    assert out.splitlines()[-1] == f"[] {policy or 'PASSIVE'}"


def test_version():
    assert run_python("-m", "nvs_cli", "--version")[0] == f"nvs {nvs.__version__}\n"


def test_exports_are_functions_and_nothing_else_is_made_up():
    assert set(nvs.__all__) <= set(dir(nvs))
    assert all(callable(getattr(nvs, name)) for name in nvs.__all__ if name != "__version__")
    assert not hasattr(nvs, "loading")


def test_a_name_that_the_terminal_cannot_encode_is_spelt_out(posed_source):
    out, _ = run_python("-m", "nvs_cli", "process", posed_source, "-p", "狐", PYTHONIOENCODING="cp1252")
    assert "Wrote the project \\u72d0" in out


def test_a_bare_machine_can_train_score_and_render_pictures(trained_project):
    run_python("-c", WITHOUT_EXTRAS)
    assert (trained_project / "runs/splat-2/metrics.json").is_file()
    assert len(list(Path("out").glob("*.png"))) == len(list(Path("orbit").glob("*.png"))) == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_in_training_leaves_a_model_that_can_be_used_and_resumed(trained_project):
    arguments = ["train", "--steps", 1_000_000, "--holdout", 6, "--json"]
    # A test run that was started in the background passes on a SIGINT that is ignored.
    listening = "import signal; signal.signal(2, signal.default_int_handler); import nvs_cli.__main__"
    with start_python("-c", listening, *arguments) as child:
        try:
            assert any(line.startswith("Training...") for line in child.stderr)
            child.send_signal(signal.SIGINT)
            out, err = child.communicate(timeout=120)
        finally:
            child.kill()
    stopped = json.loads(out)
    assert (child.returncode, stopped["finished"]) == (130, False)
    assert "Traceback" not in err
    assert json.loads(invoke("eval", "--json").stdout)["run"] == "splat-2"

    config_path, steps = trained_project / "runs/splat-2/config.json", stopped["steps"] + 5
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"steps": steps}))  # to see it end
    resumed = json.loads(invoke(*suggested(err)[0], "--json").stdout)
    assert (resumed["run"], resumed["finished"], resumed["steps"]) == ("splat-2", True, steps)
