"""Words, markup and tokens: from a prompt's text to positions among the keys."""
