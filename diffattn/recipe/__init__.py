"""The recipe: its settings, the methods that it can name, and how it is stored."""
