"""What a job gives, and saving it."""
