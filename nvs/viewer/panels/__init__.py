"""Each module here is one group of controls in the viewer's side panel."""
