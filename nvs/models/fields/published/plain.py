"""Training without what `field` adds to it."""

from dataclasses import dataclass

from nvs.models.fields.composition import Composition


@dataclass(frozen=True)
class Plain(Composition):
    """Single pixels, sharp from the start, and no help from the sparse points. It goes first among a method's bases."""

    rays: int | None = 4096
    squares: tuple[float, float, float] = (0.0, 0.0, 0.0)
    first_blur: float = 1.0
    guidance: float = 0.0
