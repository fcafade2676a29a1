"""Encodings turn points of the unit cube into the features that a network takes."""
