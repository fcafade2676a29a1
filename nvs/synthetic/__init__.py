"""This package generates scenes with exact cameras and geometry, for the demo, pretraining and the tests."""
