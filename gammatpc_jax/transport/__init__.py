"""Monte Carlo transport of electrons in liquid argon."""
