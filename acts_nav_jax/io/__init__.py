"""Readers and writers of geometries, fields, particles and tracks."""
