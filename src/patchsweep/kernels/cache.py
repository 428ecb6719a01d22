"""Numba's cache of compiled code on disk, made to survive damage: what can't be trusted is compiled again."""

import contextlib
import hashlib
import pickle
from typing import Any

from numba.core import caching, serialize


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Stores a checksum with each entry, since damaged machine code may unpickle and then crash the process."""

    def _load_index(self) -> dict[Any, str]:
        try:
            return dict(super()._load_index())
        except Exception:  # unpickling garbage may raise anything
            return {}

    @staticmethod
    def _checksum(key: Any, code: bytes) -> bytes:
        """It covers the key too, so that an index which names the wrong file is noticed."""
        return hashlib.sha256(repr(key).encode() + code).digest()

    def load(self, key: Any) -> Any:
        try:
            checksum, code = super().load(key)
            return pickle.loads(code) if checksum == self._checksum(key, code) else None
        except Exception:  # there is no entry, or it is garbage
            return None

    def save(self, key: Any, data: Any) -> None:
        code = serialize.dumps(data)
        with contextlib.suppress(OSError, ValueError):  # a full disk costs the next process only time
            super().save(key, (self._checksum(key, code), code))


def cached_on_disk(compiled: Any) -> Any:
    """Give a cache to a Numba dispatcher or C function that is not compiled yet, if a folder can be written."""
    with contextlib.suppress(RuntimeError, OSError):
        compiled.enable_caching()
        compiled._cache._cache_file.__class__ = _CheckedFiles
    return compiled
