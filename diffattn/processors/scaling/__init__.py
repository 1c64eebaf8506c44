"""Processors for drawing at other sizes than in training, and for scaling heads' outputs."""
