"""Fields, the arcs that tracks follow in them, their crossings with surfaces, and material."""
