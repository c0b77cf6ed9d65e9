"""The detector response: from energy deposits to voxels of charge."""
