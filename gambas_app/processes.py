"""Termination of worker processes."""

import multiprocessing
import os
import signal
from functools import cache
from threading import Thread


@cache
def exit_with_parent() -> None:
    """In a worker process, ignore SIGINT (the parent handles it) and exit when the parent exits."""
    if parent := multiprocessing.parent_process():
        signal.signal(signal.SIGINT, signal.SIG_IGN)

        def wait_for_parent_exit() -> None:
            parent.join()
            os._exit(1)

        Thread(target=wait_for_parent_exit, daemon=True).start()
