"""How each bundled model is built, and what it learns from. `training.train` runs them."""
