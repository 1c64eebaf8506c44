"""Which tokens form blocks, which pairs of blocks are exact, and what stands in for the rest."""
