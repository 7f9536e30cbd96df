"""The background process: a fresh Python that never touches a GPU, and never imports the user's `__main__`."""

import glob
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import IO, Any

from ..core.process_limits import usable_cores

_NICENESS = 19
# A process is replaced after so many jobs, which bounds what its caches and the compiler hold.
_MOST_JOBS = 200
# The process takes each module from where the program took it, and any other from what is installed.
_START = f"""
import json, os, sys
from importlib.machinery import PathFinder
os.nice({_NICENESS})
folders, more = json.loads(sys.argv[2])
class AsInTheProgram:
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [folders[name]]) if name in folders else None
sys.meta_path.insert(0, AsInTheProgram)
sys.path += more
from {__name__} import serve
serve(int(sys.argv[1]))
"""
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_FLAGS = {"isolated": "-I", "ignore_environment": "-E", "no_user_site": "-s", "no_site": "-S"}


def _module_folders() -> dict[str, str]:
    """Find the folder of each top-level module that the program has imported. No lazy module is woken by this."""
    folders = {}
    for name, module in sys.modules.copy().items():
        spec = inspect.getattr_static(module, "__spec__", None) if "." not in name else None
        if isinstance(spec, ModuleSpec) and spec.name == name and spec.has_location and spec.origin:
            is_package = spec.submodule_search_locations is not None
            folders[name] = os.path.dirname(os.path.dirname(spec.origin) if is_package else spec.origin)
    return folders


def _library_folders() -> list[str]:
    """List the folders of the program's path that packages are installed in. The others hold the user's own files."""
    folders = (entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry))
    return [folder for folder in folders if next(glob.iglob("*.dist-info", root_dir=folder), None)]


def _command(descriptor: int) -> list[str]:
    flags = [flag for name, flag in _FLAGS.items() if getattr(sys.flags, name)] + ["-B"] * sys.dont_write_bytecode
    places = json.dumps([_module_folders(), _library_folders()])
    return [sys.executable, *flags, "-P", "-c", _START, str(descriptor), places]


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return inherited | dict.fromkeys(_ONE_THREAD, "1") | {"CUDA_VISIBLE_DEVICES": ""}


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
    """The caller's end, for one helper thread. The process starts when it is first asked, and again if it has died."""

    def __init__(self, seat: IO[bytes] | None) -> None:
        self._seat, self._jobs = seat, 0
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Any = None

    def _start(self) -> None:
        # Writing to a process that has died must not end a program that has restored SIGPIPE's default action.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        self._pipe, far_end = Pipe()
        with far_end:
            self._process = subprocess.Popen(
                _command(far_end.fileno()),
                env=_environment(),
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
