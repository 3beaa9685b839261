"""The one exception that users see."""


class Error(Exception):
    """A model, input or argument that cannot be handled. The message names the cause."""
