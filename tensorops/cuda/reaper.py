"""A thread that waits for the GPU and then frees things, so that callers need not wait.

Finalisers hand it work, and they can run inside any lock. That rules out concurrent.futures,
whose submit holds a lock of the whole process; a SimpleQueue may be entered again.
"""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from ..core.errors import LibraryError

_jobs: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
submit = _jobs.put


@cache
def start(driver: Any) -> None:
    def work() -> None:
        # Otherwise waiting here would spoil a graph that another thread is capturing.
        driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        while job := _jobs.get():
            with suppress(LibraryError):  # The context has failed, which the next call reports.
                job()
            del job  # It holds what it was to free.

    def stop() -> None:
        submit(None)
        thread.join()

    thread = threading.Thread(target=work, name="tensorops", daemon=True)
    thread.start()
    atexit.register(stop)
