"""Finding the picture's and the text's tokens in a model that has no registered Family."""
