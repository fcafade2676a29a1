"""This package is the `nvs` command: a thin shell over the public functions, and the only code that prints."""
