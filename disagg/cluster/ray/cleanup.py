"""Cleans up after a private Ray whose owner was killed: Ray's agents would stay for a minute.

Its argument is Ray's folder. The owner holds the other end of standard input, and writes Ray's
process ids there once they have started.
"""

import contextlib
import shutil
import sys
from collections.abc import Iterable

import psutil


def end(processes: Iterable[psutil.Process]) -> None:
    """Kills the processes. psutil does not signal an id that has since been reused."""
    processes = list(processes)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


def main() -> None:
    processes = []
    for pid in sys.stdin:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    end(processes)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
