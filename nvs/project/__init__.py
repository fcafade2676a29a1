"""This package reads and writes the project directory: its views, its runs and the results that commands store."""
