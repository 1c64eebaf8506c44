"""Finding the picture and the text in the attention of a model that has no description."""
