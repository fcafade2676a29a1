"""These are random scenes without end, which are quick enough to render while a network trains on them."""
