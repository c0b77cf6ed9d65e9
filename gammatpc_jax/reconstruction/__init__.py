"""From voxels to the head and direction of each track, with their uncertainty."""
