"""Pictures, masks, regions, heat maps and sheets. Nothing here knows of attention."""
