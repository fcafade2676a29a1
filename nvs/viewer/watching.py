"""This name has moved."""

from nvs.viewer.viewer import watching as watching
