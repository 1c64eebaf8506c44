"""Converts between a recipe and what a visitor has typed and drawn in the page."""
