"""This package renders a model along a camera path, as images, depth maps or a video."""
