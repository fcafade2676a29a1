"""This package holds the public functions. Each checks its arguments, calls a part of nvs and returns the result."""
