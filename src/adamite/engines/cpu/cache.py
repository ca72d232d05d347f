"""Keeps compiled kernels on disk, and checks each one before it is loaded.

One damaged byte of machine code would crash every run, or give wrong weights. So a kernel's file
starts with a checksum of its code, and of what that was compiled from.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_NAME_LENGTH = 24  # of hexadecimal digits. Windows needs paths to be short.


def _candidates() -> Iterator[str]:
    if given := os.environ.get("NUMBA_CACHE_DIR"):
        yield os.path.join(given, "adamite")
    if os.path.exists(__file__):  # It does not in a frozen application.
        yield os.path.join(os.path.dirname(__file__), "__pycache__")
    users = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    if os.path.isabs(users := users or os.path.expanduser("~/.cache")):  # if there is a home
        yield os.path.join(users, "adamite")


def folder() -> Path | None:
    """Return the first of the places for a cache that can be written, if any."""
    for candidate in map(Path, _candidates()):
        with contextlib.suppress(OSError):
            candidate.mkdir(parents=True, exist_ok=True)
            (probe := _draft_in(candidate)).touch()
            probe.unlink()
            return candidate
    return None


def _draft_in(place: Path) -> Path:
    return place / os.urandom(_NAME_LENGTH // 2).hex()


def kept(identity: str, make: Callable[[], bytes]) -> bytes:
    """Read what `make` gave for this identity before. If that is missing or damaged, call it."""
    if (place := folder()) is None:
        return make()
    key = hashlib.sha256(identity.encode())
    path = place / f"{key.hexdigest()[:_NAME_LENGTH]}{SUFFIX}"

    def signed(payload: bytes) -> bytes:
        return hashlib.sha256(key.digest() + payload).digest() + payload

    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content == signed(payload := content[_CHECKSUM_BYTES:]):
            return payload
    payload, draft = make(), _draft_in(place)
    with contextlib.suppress(OSError):  # A full disk only costs the next run a compilation.
        try:
            draft.write_bytes(signed(payload))
            draft.replace(path)  # in one move, so that other processes see all of it or none
        finally:
            draft.unlink(missing_ok=True)
    return payload
