"""Jobs of several passes that make pictures."""
