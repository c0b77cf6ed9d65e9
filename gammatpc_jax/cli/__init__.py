"""The `gammatpc` command."""

from pathlib import Path

from gammatpc_jax.cli.verbs import command
from trackjax.sweep_verbs import add_sweep_verbs

_SCORES = (
    "mean_head_error_mm",
    "median_head_error_mm",
    "median_direction_error_deg",
    "radius68_coverage",
    "interval95_coverage",
    "mpiw_at_95_coverage_mm",
)
add_sweep_verbs(
    command,
    headline={name: f"overall.{name}" for name in _SCORES} | {f"{n}_sigma": f"overall.errors.{n}" for n in _SCORES},
    starter=Path(__file__).with_name("starter_config.py"),
)

main = command.main
