"""Clients that send one request after another, and keep every reply."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def traffic(requests, pause=0.2):
    """Calls each function again and again, and gives a list of results for each. A failure is
    raised at the end of the block."""
    done, results = threading.Event(), [[] for _ in requests]

    def repeat(request, own):
        while not done.wait(pause):
            own.append(request())
        own.append(request())

    with ThreadPoolExecutor(len(requests)) as pool:
        futures = list(map(pool.submit, [repeat] * len(requests), requests, results))
        try:
            yield results
        finally:
            done.set()
        for future in futures:
            future.result()
