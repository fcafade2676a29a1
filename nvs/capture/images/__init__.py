"""These modules work on pixels: video frames, masks, panoramas and undistortion."""
