"""The `acts-nav` command."""

from pathlib import Path

from acts_nav_jax.cli.verbs import command
from trackjax.sweep_verbs import add_sweep_verbs

add_sweep_verbs(
    command,
    headline={name: name for name in ("top1", "top2", "top3", "top5", "top10", "first_step_top1", "missing_edge")},
    starter=Path(__file__).with_name("starter_config.py"),
)

main = command.main
