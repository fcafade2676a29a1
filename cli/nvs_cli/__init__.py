"""The `nvs` command: a thin shell over the functions of the nvs package, and the only code that prints."""
