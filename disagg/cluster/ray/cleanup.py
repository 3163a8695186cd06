"""Cleans up after a private Ray whose owner was killed: Ray's agents would stay for a minute.

Arguments: Ray's folder, then its process ids. The owner holds the other end of standard input.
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
    folder, *pids = sys.argv[1:]
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    end(processes)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
