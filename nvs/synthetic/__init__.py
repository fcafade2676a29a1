"""Generated scenes with exact cameras and geometry."""
