"""Samplers choose where along each ray the field is evaluated."""
