"""Running tasks with joblib, behind one progress bar."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import joblib
from joblib import cpu_count, effective_n_jobs, parallel_config, wrap_non_picklable_objects
from joblib.parallel import get_active_backend
from sklearn import config_context, get_config
from sklearn.utils import parallel as sklearn_parallel
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from permimp._utils.checks import check_count, is_integer

_LOOKS_LARGE = 2**20  # bytes
_BATCHES_PER_WORKER = 4
_TORCH_DEVICES = ("cpu", "cuda")


class _Shipment:
    """What all the tasks share. Dask sends an argument only once if it looks large."""

    def __init__(self, function: Callable[..., Any], n_threads: int) -> None:
        self.function = function
        self.config = get_config()
        self.torch_modes = _torch_modes()
        self.cancelled = False
        self.process = os.getpid()
        openmp = _thread_pools().select(user_api="openmp").info()
        self.n_openmp_threads = min([n_threads, *(pool["num_threads"] for pool in openmp)])

    def __sizeof__(self) -> int:
        return _LOOKS_LARGE


def _torch_modes() -> list[Callable[[], Any]]:
    """List the caller's PyTorch modes, such as ``no_grad``. Each thread has its own."""
    torch = sys.modules.get("torch")
    modes: list[Callable[[], Any]] = []
    if torch is None:
        return modes
    if torch.is_inference_mode_enabled():
        modes.append(torch.inference_mode)
    if not torch.is_grad_enabled():
        modes.append(torch.no_grad)
    if hasattr(torch, "get_autocast_dtype"):  # since PyTorch 2.4
        for device in filter(torch.is_autocast_enabled, _TORCH_DEVICES):
            modes.append(partial(torch.autocast, device, torch.get_autocast_dtype(device)))
    return modes


_running: ContextVar[_Shipment] = ContextVar("shipment")


def stop_if_cancelled() -> None:
    """End a task whose caller has left, as after Ctrl-C. Nothing else can stop a thread."""
    if (shipment := _running.get(None)) and shipment.cancelled:
        raise CancelledError


def _work(shipment: _Shipment, *arguments: Any) -> Any:
    with ExitStack() as stack:
        stack.callback(_running.reset, _running.set(shipment))
        stack.enter_context(config_context(**shipment.config))
        stack.enter_context(parallel_config(backend="sequential"))  # for a model's own n_jobs
        for mode in shipment.torch_modes:
            stack.enter_context(mode())
        # OpenMP keeps a limit for each thread. In another process, joblib has set it.
        if shipment.process == os.getpid():
            stack.enter_context(_at_most(shipment.n_openmp_threads, "openmp"))
        return shipment.function(*arguments)


def _at_most(n_threads: int, user_api: str) -> Any:
    pools = _thread_pools().select(user_api=user_api)
    above = [pool["filepath"] for pool in pools.info() if pool["num_threads"] > n_threads]
    return pools.select(filepath=above).limit(limits=n_threads)


def _thread_pools() -> ThreadpoolController:
    """Finding the pools takes milliseconds, so look again only after an import."""
    return _find_thread_pools(len(sys.modules))


@lru_cache(maxsize=1)
def _find_thread_pools(n_modules: int) -> ThreadpoolController:
    return ThreadpoolController()


class _SharedSettings:
    """Puts the process's warning filters and BLAS limits back when the last of our threads ends.

    scikit-learn changes both for a moment when it predicts. If two threads do so at once, the
    later one restores what the earlier had set.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_users = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_users:
                self._restore.enter_context(warnings.catch_warnings())  # which changes no filter
                self._restore.enter_context(_thread_pools().select(user_api="blas").limit())
            self._n_users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_users -= 1
            if not self._n_users:
                self._restore.close()


_KEEPING_SETTINGS = _SharedSettings()


@contextmanager
def in_background(function: Callable[[], Any]) -> Iterator[Future[Any]]:
    """Run a function in one more thread, beside the body of the ``with`` block."""
    shipment = _Shipment(function, n_threads=1)
    with _KEEPING_SETTINGS, ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(_work, shipment)
        finally:
            shipment.cancelled = True


def _backend_has_threads() -> bool:
    """Tell whether joblib will follow our wish for threads, or the caller has set its backend."""
    backend, _ = get_active_backend(prefer="threads")
    return getattr(backend, "supports_sharedmem", False)


def _leaving_a_core(
    function: Callable[[Any], Any], n_workers: int, other_work: Future[Any]
) -> Callable[[Any], Any]:
    """Hold one worker back. The other work cannot be divided, so it would else end last."""
    cores = threading.Semaphore(n_workers - 1)
    other_work.add_done_callback(lambda _: cores.release())

    def in_turn(task: Any) -> Any:
        with cores:
            stop_if_cancelled()
            return function(task)

    return in_turn


@dataclass(frozen=True)
class Workers:
    """The caller's ``n_jobs`` and ``verbose``."""

    n_jobs: int | None = 1
    verbose: int = 0
    beside: Future[Any] | None = None  # work in the background, which keeps one core until it ends

    def __post_init__(self) -> None:
        if self.n_jobs is not None and not (is_integer(self.n_jobs) and self.n_jobs != 0):
            raise ValueError(f"n_jobs must be None or an integer but 0; got {self.n_jobs!r}.")
        check_count("verbose", self.verbose, 0, also=(False, True))

    @property
    def count(self) -> int:
        return effective_n_jobs(self.n_jobs)

    @property
    def local_count(self) -> int:
        """How many threads this process may use, when the workers may be on other machines."""
        return min(self.count, cpu_count()) if self.count > 1 else 1

    @property
    def quiet(self) -> "Workers":
        """The same workers, for work inside a loop that shows the progress itself."""
        return Workers(self.n_jobs)

    def track(self, items: Any, total: int | None = None) -> Generator[Any, None, None]:
        """Iterate, and show the progress if asked to."""
        if self.verbose:
            items = tqdm(items, desc="permimp", total=total, unit="task", file=sys.stderr)
        yield from items

    def map(
        self, function: Callable[[Any], Any], tasks: Sequence[Any], *, threads: bool = False
    ) -> Generator[Any, None, None]:
        """Yield ``function(task)`` in order. Use ``threads`` if it releases the GIL."""
        count = min(self.count, len(tasks))
        if count <= 1:
            return self.track(map(function, tasks), len(tasks))
        return self.track(self._in_parallel(function, tasks, count, threads), len(tasks))

    def _in_parallel(
        self, function: Callable[[Any], Any], tasks: Sequence[Any], count: int, threads: bool
    ) -> Iterator[Any]:
        # Processes get the model again with each batch, so they get few batches.
        options = {
            "n_jobs": self.count,  # joblib forgets that of parallel_config when it picks threads
            "prefer": "threads" if threads else None,
            "batch_size": 1 if threads else max(1, len(tasks) // (_BATCHES_PER_WORKER * count)),
        }
        # scikit-learn's Parallel sets the warning filters in each task, which is unsafe in threads.
        backend = joblib if threads else sklearn_parallel
        try:
            parallel = backend.Parallel(return_as="generator", **options)
        except ValueError:  # "multiprocessing" has neither generators nor cloudpickle
            parallel = backend.Parallel(**options)
            function = wrap_non_picklable_objects(function)
        if threads and self.beside is not None and _backend_has_threads():
            function = _leaving_a_core(function, count, self.beside)
        n_threads = max(1, cpu_count() // count)
        shipment = _Shipment(function, n_threads)
        with ExitStack() as stack:
            if threads:  # joblib limits the BLAS threads of processes, but not those of this one
                stack.enter_context(_KEEPING_SETTINGS)
                stack.enter_context(_at_most(n_threads, "blas"))
            try:
                yield from parallel(backend.delayed(_work)(shipment, task) for task in tasks)
            finally:
                shipment.cancelled = True
