"""Putting a stored model to use: loading, saving and exporting it."""
