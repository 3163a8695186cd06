"""Process-wide set-up of a gateway: file descriptors, malloc, the GIL and garbage collection."""

import asyncio
import contextlib
import ctypes
import errno
import gc
import logging
import mmap
import os
import resource
import sys
import time

from disagg.common.descriptors import raise_descriptor_limit

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MOST_DESCRIPTORS = 1 << 20
_SLOW_TO_COPY, _TURN_SECONDS = 4 << 20, 0.005
_WIDEST_CHARACTER, _TOUCHED_AT_ONCE = 4, 2 << 20
_CHECK_SECONDS, _REMINDER_SECONDS = 1, 60


def tune_process() -> None:
    raise_descriptor_limit(_MOST_DESCRIPTORS)
    # By default glibc keeps freed blocks of up to 32 MiB, and keeps them for each thread.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)  # what a window of text takes to tokenize
        mallopt(_M_ARENA_MAX, 2)
    # The event loop waits this long for the GIL at each callback, while a thread renders a prompt.
    sys.setswitchinterval(0.0005)
    gc.collect()
    gc.freeze()


def yield_gil(size: int) -> None:
    """Gives the event loop a turn, between two calls that each hold the GIL for `size` bytes.

    Passing a token on takes the GIL several times, so a stream would wait for several calls."""
    if size > _SLOW_TO_COPY:
        time.sleep(_TURN_SECONDS)


def before_long_text(length: int) -> None:
    """As `yield_gil`, before a call that makes a string of up to this length.

    One emoji makes it four bytes a character, and a virtual machine that hands free pages back to
    its host takes 5 ms a MiB to touch them again. So they are touched here first, without the GIL.
    """
    if length > _SLOW_TO_COPY:
        flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
        with contextlib.ExitStack() as stack:
            for _ in range(0, _WIDEST_CHARACTER * length, _TOUCHED_AT_ONCE):
                stack.enter_context(mmap.mmap(-1, _TOUCHED_AT_ONCE, flags))


async def watch_descriptors() -> None:
    """Logs when file descriptors run out, as libuv then drops new connections in silence."""
    while True:
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
                log.error("out of file descriptors (ulimit -n %d): new connections fail", limit)
                await asyncio.sleep(_REMINDER_SECONDS)
        await asyncio.sleep(_CHECK_SECONDS)
