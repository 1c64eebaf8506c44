"""Planning which tokens form blocks, which pairs are exact, and how to approximate the rest."""
