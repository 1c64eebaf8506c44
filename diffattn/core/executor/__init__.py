"""Merging the edits of one attention call, and running them by the cheapest exact route."""
