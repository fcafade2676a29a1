"""This module runs `python -m nvs_cli`, for a checkout that is not installed."""

from nvs_cli.main import main

main()
