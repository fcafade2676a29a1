"""This package holds the scene models, and the methods that train them. Start with base.py and method.py."""
