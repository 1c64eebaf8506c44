"""Planning token blocks, which block pairs get full attention, and how to approximate the rest."""
