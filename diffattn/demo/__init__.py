"""The small bundled models, and a demonstration that runs on them."""
