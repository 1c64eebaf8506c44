"""Each method at its defaults against a floor, and the pages that show the results."""
