"""Every error that envserver raises."""


class EnvServerError(Exception):
    """The base of them all."""


class InvalidRequest(EnvServerError, ValueError):
    """An argument was wrong. Nothing has changed."""

    accepted: tuple[int, ...] = ()  # Of a call that some envs refused: the places of the others.
    row_multiple = 1  # The rows of one env, where a request would have parted them.


class CallOrderError(EnvServerError):
    """The call does not fit the pool's state, such as a step before the first reset."""


class WorkerCrashed(EnvServerError):
    """A process that served the pool died, or its env failed. `reset()` revives the pool."""


class StepTimeout(EnvServerError):
    """An env took longer than `step_timeout`. `reset()` revives the pool."""


class ServerUnavailable(EnvServerError):
    """The server cannot be reached, or is gone along with its pools."""


class AccessDenied(EnvServerError):
    """The key is missing or wrong, or the socket is another user's."""


class OutOfCapacity(EnvServerError):
    """The request is past one of the server's limits. Nothing has changed."""


BY_NAME = {error.__name__: error for error in EnvServerError.__subclasses__()}
