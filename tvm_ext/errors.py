"""The one exception that users see."""


class Error(Exception):
    """A model, input or argument that cannot be handled. The message names the cause."""


def first_line(error: BaseException) -> str:
    """What a library's exception says, without the stack trace or IR that may follow."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
