"""The project directory: its views and its runs."""
