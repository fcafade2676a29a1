"""Measure nvs against its targets. The status is 1 if a target is missed or a row fails."""

import argparse
import shutil
import sys
from datetime import datetime
from fractions import Fraction
from pathlib import Path

from tests.benchmarks import curves, store
from tests.benchmarks.figures import table
from tests.benchmarks.measuring import BenchError
from tests.benchmarks.references import Scorer, Yardstick
from tests.benchmarks.rows import ROWS, Bench


def main():
    bench, names, fresh = _read_arguments()
    results, remarks, failed = {}, [], False
    if not bench.yardstick.files:
        remarks.append(f"No yardstick at {bench.yardstick.script} (PROTOTYPE=): times are not scaled to this machine.")
    if not bench.scorer.files:
        remarks.append(f"No scorer at {bench.scorer.script} (SCORER=): poses and meshes are not scored.")
    for name in names:
        try:
            _obtain(name, bench, fresh, results, remarks)
        except BenchError as error:
            remarks.append(f"{name} FAILED: {error}.")
            failed = True
    remarks += curves.plot(results, store.STORE)
    print("", table(results), "", curves.table(results), "", *remarks, sep="\n")
    return int(failed or any(figure.verdict == "MISSED" for figures in results.values() for figure in figures))


def _read_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--data", type=Path, required=True, help="the folder of scenes")
    parser.add_argument("--prototype", type=Path, help="the yardstick; by default DATA/../prototype/train.py")
    parser.add_argument("--scorer", type=Path, help="by default DATA/../tools/score.py")
    parser.add_argument("--share", type=Fraction, default="1/3", help="of the yardstick's seconds, to train for")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--opensplat", type=Path, help="an OpenSplat binary; by default the one on the PATH, if any")
    parser.add_argument("--fresh", action="store_true", help="measure again even what is stored")
    given = parser.parse_args()
    names = [name for word in given.rows for name in word.split(",") if name]
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if given.share <= 0:
        parser.error("--share must be above 0")
    data = given.data.resolve()
    prototype = (given.prototype or data.parent / "prototype").resolve()
    yardstick = Yardstick(prototype if prototype.suffix == ".py" else prototype / "train.py")
    scorer = Scorer((given.scorer or data.parent / "tools/score.py").resolve())
    chosen = [name for name, row in ROWS.items() if (name in names if names else row.by_default)]
    return (
        Bench(data, yardstick, scorer, float(given.share), given.device, given.opensplat or shutil.which("opensplat")),
        chosen,
        given.fresh,
    )


def _obtain(name, bench, fresh, results, remarks):
    """Put the row's figures into `results`: the stored ones if nothing has changed since, else new ones."""
    row, folder = ROWS[name], store.STORE / name
    scenes = [bench.data / scene for scene in row.scenes]
    if missing := [scene for scene in scenes if not scene.is_dir()]:
        raise BenchError(f"there is no scene at {missing[0]} (DATA=)")
    if row.after and row.after not in results:
        _obtain(row.after, bench, False, results, remarks)

    def current_key():
        settings = [bench.share, bench.device, str(bench.opensplat), repr(results.get(row.after))]
        return store.key_of(settings, scenes, [*bench.yardstick.files, *bench.scorer.files])

    key = current_key()
    if not fresh and folder.is_dir() and (stored := store.load(name, key)):
        results[name] = stored[0]
        remarks.append(f"{name} was measured on {stored[1]}, with the same code and data. FRESH=1 measures it again.")
        return
    store.forget(name)
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    results[name] = row.measure(bench, folder)
    if current_key() == key:
        store.save(name, key, results[name], f"{datetime.now():%Y-%m-%d %H:%M}")
    else:
        remarks.append(f"{name} is not stored: code or data changed while it was measured.")


if __name__ == "__main__":
    sys.exit(main())
