"""These modules check imported cameras against feature matches, and correct the usual export mistakes."""
