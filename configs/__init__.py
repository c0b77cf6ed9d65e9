"""Settings of the shipped models and the studies."""
