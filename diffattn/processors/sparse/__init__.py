"""Methods that approximate the picture's attention to itself, and keep the text exact."""
