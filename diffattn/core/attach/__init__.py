"""Putting processors on a pipeline or a bare denoiser, and taking them off."""
