"""Whether compiled code can run, and whether it is ready, asked before importing numba."""

import hashlib
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

damaged_caches: list[str] = []  # a folder for each cache entry that this process could not read


def compiler_problem() -> str | None:
    """Say why compiled code cannot run, or return None if it can.

    Ask only when compiled code is wanted: unless the environment settles it, this imports numba.
    """
    switched_off = "the compiler is switched off (NUMBA_DISABLE_JIT)"
    if "numba" not in sys.modules and os.environ.get("NUMBA_DISABLE_JIT") == "1":
        return switched_off
    try:
        from numba.core import config
    except (ImportError, OSError) as error:
        return f"the compiler, numba, cannot be imported ({error})"
    return switched_off if vars(config)["DISABLE_JIT"] else None


def is_ready(module: str, function: str) -> bool:
    """Tell whether a function is compiled in this process, or seems to be cached on disk."""
    imported = getattr(sys.modules.get(module), function, None)
    if getattr(imported, "signatures", None):
        return True
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        return False
    source = Path(spec.origin)
    pattern = f"{source.stem}.{function}-*.py{sys.version_info.major}{sys.version_info.minor}*.nbi"
    with suppress(OSError):
        indexes = (index for folder in _cache_folders(source) for index in folder.glob(pattern))
        return any(index.stat().st_mtime >= source.stat().st_mtime for index in indexes)
    return False


def _cache_folders(source: Path) -> list[Path]:
    """List the folders in which numba may keep the machine code of a source file."""
    digest = hashlib.sha1(str(source.parent).encode(), usedforsecurity=False).hexdigest()
    name = f"{source.parent.name}_{digest}"
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, name)]
    user_caches = {"darwin": "~/Library/Caches/numba", "win32": "~/AppData/Local/numba/Cache"}
    elsewhere = os.environ.get("XDG_CACHE_HOME", "~/.cache") + "/numba"
    user_cache = os.path.expanduser(user_caches.get(sys.platform, elsewhere))
    return [source.parent / "__pycache__", Path(user_cache, name)]
