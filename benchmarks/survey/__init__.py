"""What works on each of diffusers' denoiser classes."""
