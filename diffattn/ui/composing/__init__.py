"""From what a visitor has typed and drawn to a recipe, and back."""
