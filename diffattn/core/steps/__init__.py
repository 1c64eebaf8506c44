"""Counting steps, hooking the denoiser and the scheduler, and running extra forward passes."""
