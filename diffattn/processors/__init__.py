"""One method per file, in folders by purpose."""
