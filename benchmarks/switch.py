"""An Ethernet switch between TAP devices, which delays, loses and cuts off frames.

It runs in user space, since many kernels lack netem. The hosts' own TCP and ARP run over it.
"""

import fcntl
import heapq
import itertools
import os
import random
import select
import struct
import threading
import time
from collections import Counter

MTU = 9000
_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x2, 0x1000


def mac_address(port: int) -> str:
    return f"02:00:00:00:00:{port:02x}"


class Switch:
    """Port N is the device tapN, which must have `mac_address(N)`. A frame takes from half to one
    and a half of `delay` seconds, keeps its order, and is lost with the probability `loss`."""

    def __init__(self, ports: int, delay: float, loss: float, seed: int) -> None:
        self.cuts: frozenset[frozenset[int]] = frozenset()  # pairs of ports that pass nothing
        self.frames: Counter[str] = Counter()
        self._delay, self._loss, self._rng = delay, loss, random.Random(seed)
        self._taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(ports)]
        for port, tap in enumerate(self._taps):
            request = struct.pack("16sH22x", f"tap{port}".encode(), _IFF_TAP | _IFF_NO_PI)
            fcntl.ioctl(tap, _TUNSETIFF, request)
        self._on_the_way: list[tuple[float, int, int, bytes]] = []  # a heap: due, number, port
        self._numbers, self._last_due = itertools.count(), dict[tuple[int, int], float]()

    def start(self) -> None:
        """Call it once every device is up. It runs until the process ends."""
        threading.Thread(target=self._run, name="switch", daemon=True).start()

    def _run(self) -> None:
        while True:
            while self._on_the_way and self._on_the_way[0][0] <= time.monotonic():
                _, _, port, frame = heapq.heappop(self._on_the_way)
                os.write(self._taps[port], frame)
            wait = max(self._on_the_way[0][0] - time.monotonic(), 0) if self._on_the_way else None
            for tap in select.select(self._taps, [], [], wait)[0]:
                self._forward(self._taps.index(tap), os.read(tap, 2 * MTU))

    def _forward(self, source: int, frame: bytes) -> None:
        is_broadcast = frame[0] & 1
        for port in range(len(self._taps)) if is_broadcast else [frame[5]]:
            if port == source:
                continue
            if frozenset((source, port)) in self.cuts:
                self.frames["cut_off"] += 1
            elif self._rng.random() < self._loss:
                self.frames["lost"] += 1
            else:
                self.frames["passed"] += 1
                due = time.monotonic() + self._delay * self._rng.uniform(0.5, 1.5)
                due = self._last_due[source, port] = max(due, self._last_due.get((source, port), 0))
                heapq.heappush(self._on_the_way, (due, next(self._numbers), port, frame))
