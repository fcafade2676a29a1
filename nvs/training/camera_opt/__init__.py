"""Camera optimization: refining each training photo's pose and exposure beside the model, whatever the method."""
