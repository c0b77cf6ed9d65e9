"""The `acts-nav` command."""

from acts_nav_jax.cli.verbs import command

main = command.main
