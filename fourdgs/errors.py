"""The one exception that stands for a mistake in what the user gave us."""


class InputError(Exception):
    """Bad input. The command line prints the message, with no traceback, and exits non-zero."""
