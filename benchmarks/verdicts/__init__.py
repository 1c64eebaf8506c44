"""One paired measure for each method, at its defaults."""
