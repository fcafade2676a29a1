"""This package has what CPU kernels are built from: the compiler, its cache, SIMD vectors and memory access."""
