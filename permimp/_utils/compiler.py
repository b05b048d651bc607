"""The numba decorator. Import this only where compiled code is needed."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache
from numba.extending import is_jitted

from permimp._utils import vectors


class _RepairingCache(FunctionCache):
    """A cache that compiles again if a file is damaged. numba's own would raise on every run."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Make the key depend on the files of the compiled functions that this one may call.

        numba itself notices only a change to the function's own file.
        """
        imported = filter(is_jitted, [*self._py_func.__globals__.values()])
        files = {vectors.__file__, *(other.py_func.__code__.co_filename for other in imported)}
        sources = b"".join(Path(file).read_bytes() for file in sorted(files))
        return super()._index_key(sig, codegen), hashlib.sha256(sources).hexdigest()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # the disk is full, or a damaged index could not be replaced
            super().save_overload(sig, data)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile on first use, release the GIL, and keep the machine code on disk if possible."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher: Any = njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # neither the package's folder nor the user's is writable
            dispatcher._cache = _RepairingCache(function)
        return dispatcher

    return decorate
