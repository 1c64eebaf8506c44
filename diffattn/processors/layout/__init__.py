"""Binding words and views to places."""
