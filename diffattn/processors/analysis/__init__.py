"""Recording and simulating attention."""
