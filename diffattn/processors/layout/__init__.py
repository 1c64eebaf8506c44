"""Processors that bind words, prompts, reference pictures and views to places."""
