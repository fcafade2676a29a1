"""The compiled loops over a mesh use these three-vectors, which are tuples of plain numbers."""

from nvs.kernels.cpu.runtime.jit import bind, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.formulas import vectors
from nvs.kernels.formulas.vectors import Vector

cross, dot, minus = bind(vectors.cross), bind(vectors.dot), bind(vectors.minus)
mix, plus, scaled = bind(vectors.mix), bind(vectors.plus), bind(vectors.scaled)


@inline
def row(rows: Memory, index: int) -> Vector:
    return rows[index, 0], rows[index, 1], rows[index, 2]


@inline
def put(rows: Memory, index: int, values: Vector) -> None:
    rows[index, 0], rows[index, 1], rows[index, 2] = values
