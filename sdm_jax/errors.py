"""Exceptions that reach a user as a message instead of a traceback."""

# What the reader of a parsed file raises when a field is missing, or has another type.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


class UserError(ValueError):
    """A mistake that the user can mend. Its text names the file or key, the cause and the cure."""


class AbsentError(UserError):
    """A dataset is not there. The text gives the key or command, and the layout expected."""


def gist(error: BaseException) -> str:
    """The start of a library's message, to quote in one of ours."""
    return str(error).partition("\n")[0][:200]


def printable(text: str) -> str:
    """On one line. A file's name may hold line ends, or bytes that are not UTF-8."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
