"""Measuring the outputs in a batch's folder, and writing tables and a grid of them."""
