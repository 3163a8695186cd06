"""Keeps the working folder off the import path. It may be a checkpoint, whose code is never run."""

import os
import sys

_OWN_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))


def is_trusted(entry: str) -> bool:
    """False for the working folder, unless that is where disagg itself was found."""
    folder = os.path.realpath(entry)
    return folder == _OWN_ROOT or folder != os.path.realpath("")


def drop_working_folder() -> None:
    """`python -m` adds it, and so does an empty entry of PYTHONPATH, in every child process too."""
    sys.path[:] = filter(is_trusted, sys.path)
    if "PYTHONPATH" in os.environ:
        entries = os.environ["PYTHONPATH"].split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(is_trusted, entries))
