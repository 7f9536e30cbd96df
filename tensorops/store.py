"""A bounded cache on disk, shared by all processes. Whatever goes wrong with it is a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_LIMIT_BYTES = 256 * 2**20
# Entries are spread over this many folders, so that a write need only scan one of them.
_SHARDS = 16
_DIGEST_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("TENSOROPS_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("tensorops")


def _path(section: str, key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return directory() / section / f"{int(name[:2], 16) % _SHARDS:x}" / name


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def read(section: str, key: str) -> bytes | None:
    path = _path(section, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _digest(path, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction takes the least recently used.
    return content


def write(section: str, key: str, content: bytes) -> None:
    path = _path(section, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        replace_file(path, _digest(path, content) + content)
        _evict(path.parent)


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing") as folder:
        aside = Path(folder) / "content"
        aside.write_bytes(content)
        aside.replace(path)


def _evict(shard: Path) -> None:
    entries = [(entry.stat(), entry.path) for entry in os.scandir(shard) if entry.is_file()]
    room = _LIMIT_BYTES // _SHARDS
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            os.unlink(path)
