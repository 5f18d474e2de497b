"""Rendering of results and training events as terminal text, CSV, images and an HTML report."""
