"""Scaling logits for other sizes, and heads' outputs."""
