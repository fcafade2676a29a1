"""This package has the hot loops. A function in `ops` runs on the `cpu` or `gpu` back end, which share `formulas`."""
