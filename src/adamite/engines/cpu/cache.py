"""Checksums for Numba's cache, which would run whatever a damaged file holds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache


@contextmanager
def verified_cache(function: Any) -> Iterator[None]:
    """Around the compilation of a function with a unique name: drop its files unless sound."""
    folder, name = Path(FunctionCache(function).cache_path), function.__qualname__
    seal = folder / f"{name}.sha256"
    if not (sound := _is_sound(seal)):
        for path in folder.glob(f"*.{name}-*.nb[ic]"):
            path.unlink(missing_ok=True)
    yield
    if not sound:
        with suppress(OSError):
            lines = (_line(path) for path in folder.glob(f"*.{name}-*.nb[ic]"))
            body = b"".join(lines)
            seal.write_bytes(sha256(body).hexdigest().encode() + b"\n" + body)


def _line(path: Path) -> bytes:
    return f"{sha256(path.read_bytes()).hexdigest()} {path.name}\n".encode()


def _is_sound(seal: Path) -> bool:
    try:
        digest, _, body = seal.read_bytes().partition(b"\n")
        if digest != sha256(body).hexdigest().encode() or body.count(b"\n") < 2:
            return False
        lines = body.splitlines(keepends=True)
        return all(_line(seal.with_name(line[65:-1].decode())) == line for line in lines)
    except OSError:
        return False
