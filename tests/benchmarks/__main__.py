"""Measure nvs against an earlier commit and its targets. The status is 1 if anything is missed or goes unmeasured."""

import argparse
import shutil
import sys
import traceback
from datetime import datetime
from pathlib import Path

from tests.benchmarks import curves, store
from tests.benchmarks.figures import table
from tests.benchmarks.measuring import Bench, BenchError, export_baseline
from tests.benchmarks.rows import DEFAULT_ROWS, ROWS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--data", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--baseline", default="2f88da7", help="the commit to compare with (default: %(default)s)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--opensplat", type=Path, help="an OpenSplat binary; by default the one on the PATH, if any")
    parser.add_argument("--projects", type=Path, help="a folder of trained projects, for the mesh rows to export from")
    parser.add_argument("--run", help="the run to use in each of those projects; by default the latest")
    parser.add_argument("--fresh", action="store_true", help="measure again even what is stored")
    given = parser.parse_args()
    names = [name for word in given.rows for name in word.split(",") if name]
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if given.run and not given.projects:
        parser.error("--run needs --projects")
    try:
        baseline = export_baseline(given.baseline, store.STORE / "baselines")
    except BenchError as error:
        parser.error(str(error))
    if not names:
        names = [name for name in DEFAULT_ROWS if given.data or not ROWS[name].scenes]
        print(f"The default rows {'with' if given.data else 'without'} DATA= are {', '.join(names)}.")
    data, opensplat = given.data and given.data.resolve(), given.opensplat or shutil.which("opensplat")
    bench = Bench(data, baseline, given.device, opensplat, given.projects and given.projects.resolve(), given.run)
    return run(bench, [name for name in ROWS if name in names], given.fresh)


def run(bench, names, fresh=False):
    """Measure the rows, print the report, and return the exit status."""
    results, remarks, failures = {}, [f"The baseline is commit {bench.baseline.root.name[:7]}."], []
    for name in names:
        try:
            _obtain(name, bench, fresh, results, remarks)
        except Exception as error:  # One broken row must not lose the measurements of the others.
            if not isinstance(error, BenchError):
                traceback.print_exc()
            failures.append(f"{name} FAILED: {error}.")
    for name, figures in results.items():
        failures += [f"{name} {each.verdict}: {each.name.strip()}." for each in figures if each.failed]
    remarks += curves.plot(results, store.STORE)
    print("", table(results), "", curves.table(results), "", *remarks, *failures, sep="\n")
    return int(bool(failures))


def _obtain(name, bench, fresh, results, remarks):
    """Put the row's figures into `results`: the stored ones if nothing has changed since, else new ones."""
    row, folder = ROWS[name], store.STORE / name
    for scene in row.scenes:
        if bench.data is None or not (bench.data / scene).is_dir():
            raise BenchError(f"it needs the data set {Path(bench.data or 'DATA', scene)}; see docs/benchmarks.md")
    if row.after and row.after not in results:
        _obtain(row.after, bench, False, results, remarks)

    def current_key():
        return store.key_of([repr(bench), repr(results.get(row.after))], [bench.data / each for each in row.scenes])

    key = current_key()
    if row.reuses and bench.projects:  # The key does not cover those projects, which may have been trained again.
        fresh = True
        remarks.append(f"{name} took its model from {bench.projects}, so that may not have had the default training.")
    if not fresh and folder.is_dir() and (stored := store.load(name, key)):
        results[name] = stored[0]
        remarks.append(f"{name} was measured on {stored[1]}, with the same code and data. FRESH=1 measures it again.")
        return
    store.forget(name)
    if folder.exists():
        shutil.rmtree(folder)
    bench.baseline.folder(folder).mkdir(parents=True)
    if not (figures := row.measure(bench, folder)):
        raise BenchError("it gave no figures")
    results[name] = figures
    if current_key() == key:
        store.save(name, key, figures, f"{datetime.now():%Y-%m-%d %H:%M}")
    else:
        remarks.append(f"{name} is not stored: code or data changed while it was measured.")


if __name__ == "__main__":
    sys.exit(main())
