"""Errors that a user can act on. Each message is one line and names its cause."""


class DisaggError(Exception):
    pass


class ConfigError(DisaggError):
    """A flag or a configuration key is wrong, or asks for what this machine cannot give."""


class ModelError(DisaggError):
    """A checkpoint cannot be found, is damaged, or needs something that is not implemented."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
