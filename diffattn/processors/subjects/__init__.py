"""Taking a subject's looks from a reference picture."""
