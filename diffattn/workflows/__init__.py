"""Workflows: methods that call the pipeline themselves, often several times."""
