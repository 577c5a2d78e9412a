"""From a variant to the tiles that hold work."""
