"""This package reads and writes images and video, with their colour spaces and metadata."""
