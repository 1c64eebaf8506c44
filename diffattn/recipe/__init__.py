"""What a job is: its settings, the methods that it can name, and their files."""
