"""The one error that users are meant to see."""


class InputError(ValueError):
    """A file, flag or argument that cannot be used. The message names the cause; commands print it as it is."""
