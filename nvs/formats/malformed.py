"""The error of a reader that has a stream of bytes, and does not know the file's name."""


class MalformedError(Exception):
    """The message goes on from "Cannot read FILE: ". `remedy` is for a file that exporting again would not mend."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy
