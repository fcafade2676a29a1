"""This package turns a trained model into a colored triangle mesh. Start reading at pipeline.py."""
