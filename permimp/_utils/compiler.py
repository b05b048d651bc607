"""The numba decorator. Import this only where compiled code is needed."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


def _fingerprint(function: Callable[..., Any]) -> str:
    """Hash what the compiler may build into a function.

    That is its file and the numbers that the file names, wherever they were defined. The same goes
    for the file of each compiled function that it imports, and so on.
    """
    digest = hashlib.sha256()
    modules = [function.__globals__]
    for names in modules:
        digest.update(Path(names["__file__"]).read_bytes())
        for name, value in names.items():
            if isinstance(value, Number):
                digest.update(f"{name} = {value!r}".encode())
            elif type(value).__module__.startswith("numba.") and hasattr(value, "__wrapped__"):
                imported = value.__wrapped__.__globals__
                if not any(imported is known for known in modules):
                    modules.append(imported)
    return digest.hexdigest()


class _RepairingCache(FunctionCache):
    """A cache that compiles again if a file is damaged. numba's own would raise on every run."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """numba itself notices only a change to the function's own file."""
        return super()._index_key(sig, codegen), _fingerprint(self._py_func)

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
