"""What the property tests share."""

from hypothesis import HealthCheck, settings


def examples(count):
    """The same examples on every run. They may share a tmp_path."""
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
