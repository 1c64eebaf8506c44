"""Taking over the attention call of a stock processor, and nothing else."""
