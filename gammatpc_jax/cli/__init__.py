"""The `gammatpc` command."""

from gammatpc_jax.cli.verbs import command

main = command.main
