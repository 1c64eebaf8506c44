"""Drawing words into a part of a given picture."""
