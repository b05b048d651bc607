"""Whether a job should run compiled code, asked before numba is imported."""

import os
import sys

from permimp._utils.errors import Declined

# Loading compiled code takes a few tenths of a second, and compiling it takes seconds.
SMALL_JOB_SECONDS = 0.1


class TooSmallToCompile(Declined):
    """The model itself does the job before compiled code could start."""


def check_compiler(model_seconds: float, insisted: bool) -> None:
    """Decline unless compiled code can run, and the model itself would take a while.

    ``model_seconds`` is estimated from the size of the job alone. So the same call gets the same
    algorithm on any machine, whatever is cached or has run before.
    """
    if model_seconds < SMALL_JOB_SECONDS and not insisted:
        raise TooSmallToCompile("the job is too small to wait for the compiler")
    if problem := compiler_problem():
        raise Declined(problem)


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
