"""The background process: a fresh Python that never touches a GPU, and never imports the user's `__main__`."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import IO, Any

from ..core.process_limits import usable_cores

_NICENESS = 19
# A process is replaced after so many jobs, which bounds what its caches and the compiler hold.
_MOST_JOBS = 200
_START = f"""
import os, sys
os.nice({_NICENESS})
sys.path[:] = sys.argv[2:]
from {__name__} import serve
serve(int(sys.argv[1]))
"""
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")


def take_seat() -> IO[bytes] | None:
    """Each program may have one process. A user's programs on one host share the seats for any more."""
    import fcntl

    for number in range(usable_cores() // 3):
        with suppress(OSError):
            path = os.path.join(tempfile.gettempdir(), f"tensorops-{os.getuid()}-seat-{number}")
            seat = open(os.open(path, os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600), "rb")  # noqa: SIM115
            try:
                fcntl.flock(seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return seat
            except OSError:
                seat.close()
    return None


class Worker:
    """The caller's end. The process starts when it is first asked, and again if it has died."""

    def __init__(self, seat: IO[bytes] | None) -> None:
        self._seat, self._jobs = seat, 0
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Any = None

    def _start(self) -> None:
        self._pipe, far_end = Pipe()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(far_end.fileno()), *map(str, sys.path)],
                env=os.environ | dict.fromkeys(_ONE_THREAD, "1") | {"CUDA_VISIBLE_DEVICES": ""},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                process_group=0,  # Ctrl-C in a terminal or a notebook is not meant for it.
            )

    def ask(self, function: Callable[[], Any]) -> Any:
        self._jobs += 1
        if self._jobs % _MOST_JOBS == 0:
            self._end()
        try:
            if self._process is None:
                self._start()
            self._pipe.send(function)
            is_success, answer = self._pipe.recv()
        except (OSError, EOFError):
            self._end()
            raise
        if not is_success:
            raise RuntimeError(answer)
        return answer

    def kill(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()

    def _end(self) -> None:
        self.kill()
        self._process = None
        if self._pipe:
            self._pipe.close()

    def close(self) -> None:
        self._end()
        if self._seat:
            self._seat.close()

    def disown(self) -> None:
        """In a forked child, for which the process is no child of its own."""
        if self._process:
            self._process.returncode, self._process = 0, None
        self.close()


def serve(descriptor: int) -> None:
    import traceback

    pipe = Connection(descriptor)
    requests: SimpleQueue[Callable[[], Any]] = SimpleQueue()

    def listen() -> None:
        """The pipe closes when the parent goes, however it goes, and the process then ends in the middle of its job."""
        try:
            while True:
                requests.put(pipe.recv())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        function = requests.get()
        try:
            pipe.send((True, function()))
        except Exception:
            pipe.send((False, traceback.format_exc()))
