"""Weighing words, and keeping subjects' words apart."""
