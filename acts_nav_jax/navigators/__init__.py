"""Ways to find the next surface, the loop that follows whole tracks with them, and their training."""
