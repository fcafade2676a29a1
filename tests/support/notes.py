"""Collecting what the library tells the user."""

from contextlib import contextmanager

from nvs import progress


@contextmanager
def collected_notes(react=lambda text: None):
    """Yields the list of notes so far. `react` is called with each as it comes."""
    notes = []

    class Collector(progress.Reporter):
        def note(self, text):
            notes.append(text)
            react(text)

    with progress.reporting_to(Collector()):
        yield notes
