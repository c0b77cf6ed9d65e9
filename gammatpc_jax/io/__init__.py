"""Files of tracks, voxels and heads. This layer knows the data types and nothing else."""
