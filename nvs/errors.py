"""The error that users see."""


class NvsError(Exception):
    """A problem that the user can put right. The message names the cause and the remedy."""


class Setback(NvsError):
    """A problem that spoils none of the work done so far. That is kept, for the next try to go on from."""
