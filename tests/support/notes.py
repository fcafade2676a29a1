"""Collecting the notes that the library gives the user."""

from contextlib import contextmanager

from nvs import progress


@contextmanager
def collected_notes():
    """Yields the list to which each note is added."""
    notes, reporter = [], progress.Reporter()
    reporter.note = notes.append
    with progress.reporting_to(reporter):
        yield notes
