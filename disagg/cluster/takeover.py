"""Tells whether `disagg serve --fleet-name` may take over a running fleet."""

import hashlib
import os
from dataclasses import fields

from disagg import __version__
from disagg.cluster.process import forwarded_variables
from disagg.common.settings import ROLES, ServeConfig
from disagg.common.settings_base import Group, about

_COMMANDS_OWN = *ROLES, "ray_address", "watch_config", "api_key", "api_key_file"


def settings_digest(config: ServeConfig, secret: str) -> bytes:
    """A hash of all that a running fleet cannot change. `config` is as the user gave it, since a
    branch on the hub may have moved."""
    names = [f.name for f in fields(config) if about(f).group != Group.LISTENERS]
    settings = {name: getattr(config, name) for name in names if name not in _COMMANDS_OWN}
    variables = sorted(forwarded_variables(os.environ).items())
    return hashlib.sha256(repr((__version__, secret, settings, variables)).encode()).digest()
