"""This package cleans up a mesh: it removes floaters, repairs the topology, and decimates."""
