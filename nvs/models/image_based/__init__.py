"""The models of the image-based methods are images with cameras: photos with depth, a light slab, or MPIs."""
