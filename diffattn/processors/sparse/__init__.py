"""Approximating the picture's attention to itself. Text is always exact."""
