"""Launchers for the benchmarks and studies; run them as `python -m experiments.NAME`."""
