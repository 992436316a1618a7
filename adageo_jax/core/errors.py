"""Errors that the user can fix. The command line prints them without a traceback."""


class AdaGeoError(Exception):
    """The base class of this package's errors."""


class InputError(AdaGeoError, ValueError):
    """An argument, setting or file is invalid."""


class InvalidStartError(InputError):
    """An episode starts where the agent cannot stand."""


class RunError(AdaGeoError, RuntimeError):
    """A run with valid input cannot continue."""


class WorkerError(RunError):
    """A simulator process exited, timed out or rendered blank frames. A restart may succeed."""
