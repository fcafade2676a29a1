"""Feed-forward methods are pretrained on many scenes, and then render a new one from its photos with no fitting.

A method subclasses `FeedForwardMethod` (method.py) and `Network` (network.py). V counts source photos, R rays, and S
the samples of a ray.
"""
