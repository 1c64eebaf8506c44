"""The result of a job, and saving it as files."""
