"""The `gammatpc` command."""

import sys

from gammatpc_jax.cli.verbs import command


def main() -> None:
    """Runs the verb on the command line."""
    sys.exit(command.main())
