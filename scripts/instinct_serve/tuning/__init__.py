"""Search for faster settings: `search` decides, `ideas` proposes, and `run` acts through the safe update."""
