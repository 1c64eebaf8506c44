"""Reading a prompt file of any format into rows, and their cells into settings."""
