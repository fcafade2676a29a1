"""This package has what GPU kernels are built from: the compiler, its cache and memory access."""
