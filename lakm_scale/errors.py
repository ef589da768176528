"""Exceptions whose messages are for users. Each message names the file, the row or offset, and a remedy."""


class LakmError(Exception):
    """Base class of the errors that the CLI prints without a traceback."""


class InputError(LakmError, ValueError):
    """The data, the labels or a parameter is invalid."""


class StoreError(LakmError):
    """A store or a saved result is incomplete, corrupt or of an unknown version."""
