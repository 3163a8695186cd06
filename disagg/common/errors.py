"""Errors that a user can act on. Each message is one line and names its cause."""


class DisaggError(Exception):
    """Base of the errors that the command prints without a traceback."""


class ConfigError(DisaggError):
    """A flag or a configuration key is wrong, or asks for what this machine cannot give."""


class ModelError(DisaggError):
    """A checkpoint cannot be found, is damaged, or needs something that is not implemented."""


def other_release(peer: str, theirs: str, local: str, ours: str) -> str:
    """The error message for a peer of another release, or "" if the releases are the same."""
    if theirs == ours:
        return ""
    runs = f"disagg {theirs}" if theirs else "an older release"
    return f"{peer} runs {runs}, but {local} runs {ours}: install one release everywhere"


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
