"""The image-based methods, whose models are pictures with cameras. Nearness is one over depth."""
