"""Files of 3D Gaussians: .ply, .splat and .spz, read and written, and a web page that shows them."""
