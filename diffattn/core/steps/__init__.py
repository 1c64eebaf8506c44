"""Counting steps, the hooks around the denoiser and the scheduler, and side passes."""
