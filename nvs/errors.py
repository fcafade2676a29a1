"""The error that users see."""


class NvsError(Exception):
    """A problem that the user can put right. The message names the cause and the remedy."""


class Setback(NvsError):
    """A problem that is no fault of the input. The work done so far is kept, and the same command can go on with it."""
