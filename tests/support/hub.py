"""Skips a test whose model cannot be downloaded."""

import huggingface_hub
import pytest


def require_on_hub(name):
    """The hub's own client is asked, so that a fault of ours never skips."""
    try:
        huggingface_hub.snapshot_download(name, allow_patterns=["config.json"])
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the hub does not serve {name}: {str(error).splitlines()[0]}")
