"""The exceptions, which carry the library's messages."""


class Error(RuntimeError):
    """A call of cliq failed."""


class ArgumentError(Error, ValueError):
    """The call was refused, and did nothing."""


class PeerError(Error):
    """A rank that the call needs has died or left."""


class MismatchError(Error):
    """Ranks made different calls."""


class DeadlineError(Error):
    """Ranks did not arrive in time."""


class AbortedError(Error):
    """A rank aborted the group."""


_BY_STATUS = {
    "CLIQ_ERR_ARGUMENT": ArgumentError,
    "CLIQ_ERR_PEER": PeerError,
    "CLIQ_ERR_MISMATCH": MismatchError,
    "CLIQ_ERR_TRUNCATED": MismatchError,
    "CLIQ_ERR_TIMEOUT": DeadlineError,
    "CLIQ_ERR_ABORTED": AbortedError,
}


def from_status(status: str, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)
