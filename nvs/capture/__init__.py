"""From photos or a posed dataset to the contents of a project."""
