"""A bounded cache on disk, shared by all processes. Whatever goes wrong with it is a miss."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from .core.errors import unless_the_system_refuses

_LIMIT_BYTES = 256 * 2**20
# Entries are spread over this many folders, so that a write need only scan one of them.
_SHARDS = 16
_DIGEST_BYTES = 32


def directory() -> Path | None:
    """None for a user with no home, as in a container that is started with a bare number."""
    if chosen := os.environ.get("TENSOROPS_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    try:
        usual = platformdirs.user_cache_path("tensorops")
    except RuntimeError:
        return None
    return usual if usual.is_absolute() else None


def _path(section: str, key: str) -> Path | None:
    name, root = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest(), directory()
    return root and root / section / f"{int(name[:2], 16) % _SHARDS:x}" / name


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def read(section: str, key: str) -> bytes | None:
    if (path := _path(section, key)) is None:
        return None
    stored = b""
    with unless_the_system_refuses():
        stored = path.read_bytes()
        os.utime(path)  # Eviction takes the least recently used.
    content = stored[_DIGEST_BYTES:]
    return content if stored[:_DIGEST_BYTES] == _digest(path, content) else None


def write(section: str, key: str, content: bytes) -> None:
    if (path := _path(section, key)) is None:
        return
    with unless_the_system_refuses():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        replace_file(path, _digest(path, content) + content)
        _evict(path.parent)


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whole."""
    with _written_aside(path, content) as aside:
        aside.replace(path)


def save_file(path: Path, content: bytes) -> None:
    """Write a user's file. It is replaced whole only where the new file can be like the old in all but its content.

    Anything else is written into: a pipe, a device, a link, a mounted file, or a file of another owner.
    """
    if not os.path.lexists(path):
        replace_file(path, content)
    elif not _replace_by_twin(path, content):
        path.write_bytes(content)


def _replace_by_twin(path: Path, content: bytes) -> bool:
    import shutil

    old = path.lstat()
    if not stat.S_ISREG(old.st_mode) or old.st_nlink > 1 or not os.access(path, os.W_OK):
        return False
    try:
        with _written_aside(path, content) as aside:
            shutil.copystat(path, aside)
            os.utime(aside)
            new = aside.stat()
            if is_twin := (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid):
                aside.replace(path)
            return is_twin
    except OSError as error:
        # After any other error, such as a full disk, writing into the file would only destroy it.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EXDEV):
            raise
        return False


@contextlib.contextmanager
def _written_aside(path: Path, content: bytes) -> Iterator[Path]:
    import tempfile

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing") as folder:
        aside = Path(folder) / "content"
        aside.write_bytes(content)
        yield aside


def _evict(shard: Path) -> None:
    entries = [(entry.stat(), entry.path) for entry in os.scandir(shard) if entry.is_file()]
    room = _LIMIT_BYTES // _SHARDS
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            os.unlink(path)
