"""Fitting a scene to a capture."""
