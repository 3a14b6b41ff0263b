"""Runs writers, and prints the lines that scripts/stacks/programs.py describes."""

import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

PRODUCTS = range(1, 9)


def run(place_order, save_receipt):
    """Each function takes a key, and gives its row's `created_at` and the ids of its rows."""
    done = threading.Event()
    printing = threading.Lock()

    def attempt(work, key, *arguments):
        try:
            created_at, *ids = work(key, *arguments)
            words = ["ok", key, int(created_at.timestamp() * 1000), *ids]
        except Exception as error:
            cause = error.__cause__ or error
            words = ["error", key, getattr(cause, "sqlstate", None), *repr(cause).split()]
            time.sleep(0.1)
        with printing:
            print(*words, flush=True)

    def write(writer):
        for n in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            attempt(place_order, f"order-{writer}-{n}", random.choice(PRODUCTS))
            attempt(save_receipt, f"receipt-{writer}-{n}")

    writers = int(sys.argv[1])
    with ThreadPoolExecutor(writers) as threads:
        results = threads.map(write, range(writers))
        sys.stdin.read()
        done.set()
        list(results)
