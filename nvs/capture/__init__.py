"""This package turns photos, a video or a posed dataset into a project. Start reading at pipeline.py."""
