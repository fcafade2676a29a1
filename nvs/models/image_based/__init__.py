"""The models of the image-based methods are images with cameras: multiplane images, or photos with depth maps."""
