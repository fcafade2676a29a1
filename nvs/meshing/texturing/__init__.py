"""This package colors a mesh from the photos, at its vertices or through a UV atlas."""
