"""This package is the browser viewer. nvs renders the model; viser streams it and draws the panels and overlays."""
