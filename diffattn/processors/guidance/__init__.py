"""Negative prompts and gradients that steer a generation."""
