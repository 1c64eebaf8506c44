"""Which processor acts on which layer, and asking each for its edits during one generation."""
