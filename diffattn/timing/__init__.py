"""Time and memory, for the report."""
