"""How many pixels can be drawn in the time of one frame, learnt from the frames so far."""

_FRAME_SECONDS = 1 / 20
_FEWEST = 64 * 36
_TRUST = 0.3  # in the latest frame, so that one slow frame does not blur the next


class Pace:
    def __init__(self, overhead: float) -> None:
        """`overhead` is the seconds that even a tiny picture takes. Where that is long, fewer pixels would not help."""
        self._overhead = overhead
        self._spare = max(_FRAME_SECONDS - overhead, overhead)
        self._pixels: float | None = None

    @property
    def pixels(self) -> float:
        return max(self._pixels or 0, _FEWEST)

    def record(self, pixels: int, seconds: float) -> None:
        affordable = pixels * self._spare / max(seconds - self._overhead, seconds / 10)
        # From the fewest, the first frames are sure to be too small, and the next can go straight to their estimate.
        known = self._pixels is not None and affordable < 2 * self._pixels
        self._pixels = self.pixels * (affordable / self.pixels) ** _TRUST if known else affordable
