"""The loaders find out what a source holds, and read its headers, cameras and masks into a `Capture`."""
