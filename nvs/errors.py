"""The error that users see."""


class NvsError(Exception):
    """A problem that the user can put right. The message names the cause and the remedy."""
