"""From gamma-ray sources to a sky image: photons, measured sites, their order, and pointing."""
