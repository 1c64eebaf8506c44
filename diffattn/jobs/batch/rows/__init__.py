"""From a prompt file of any format to rows, and from their cells to settings."""
