"""Running recipes, alone or in batches, and saving, comparing and evaluating their outputs."""
