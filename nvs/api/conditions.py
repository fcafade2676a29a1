"""This name has moved."""

from nvs.rendering.conditions import freeze_time

stopped = freeze_time
