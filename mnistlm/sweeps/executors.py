"""Execution of a sweep's runs, in local processes or on a Dask cluster. Workers use no files."""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
import warnings
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING

from mnistlm import __version__
from mnistlm.datasets import Dataset
from mnistlm.engine import load_kernels
from mnistlm.errors import InputError, RunError, require_extra
from mnistlm.spec import Net
from mnistlm.training.loop import FitResult, train_on_dataset
from mnistlm.utils.cpu import count_usable_cores, resolve_thread_count

if TYPE_CHECKING:
    from distributed import Client

MAX_ATTEMPT_COUNT = 3  # of a run whose worker process dies
CONNECT_TIMEOUT_SECONDS = 10

# Yields each run's name with its result or exception, in the order of completion.
RunOutcomes = Generator[tuple[str, FitResult | BaseException], None, None]

logger = logging.getLogger(__name__)
_worker_dataset: Dataset | None = None  # set in each local worker process


@dataclass(frozen=True)
class ExecutorConfig:
    """Where a sweep's runs execute."""

    scheduler: str | None = None  # the address of a Dask scheduler; None for local processes
    job_count: int | None = None  # of local processes; by default enough to use all cores
    threads_per_run: int | None = None


def execute_runs(nets: dict[str, Net], dataset: Dataset, config: ExecutorConfig) -> RunOutcomes:
    """Train each of the named `nets`. Closing the generator cancels the remaining runs."""
    if not nets:
        return
    if config.scheduler:
        yield from _execute_on_cluster(nets, dataset, config.scheduler, config.threads_per_run or 1)
        return
    core_count = count_usable_cores()
    default_job_count = max(core_count // (config.threads_per_run or 1), 1)
    job_count = min(config.job_count or default_job_count, len(nets))
    threads = config.threads_per_run or max(core_count // job_count, 1)
    yield from _execute_locally(nets, dataset, job_count, threads)


class _LocalWorkerPool:
    """Worker processes, each in its own executor, so that a crash affects only its own run."""

    def __init__(self, dataset: Dataset, worker_count: int) -> None:
        self._dataset = dataset
        self._context = multiprocessing.get_context("spawn")
        self._parent_pipe_reader, self._parent_pipe_writer = self._context.Pipe(duplex=False)
        self._is_terminated = threading.Event()
        self._idle_workers: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
        for _ in range(worker_count):
            self._idle_workers.put(self._start_worker())

    def train_network(self, net: Net, threads: int) -> FitResult:
        """Train on an idle worker, and retry on a new one if it dies. Blocks until done."""
        worker = self._idle_workers.get()
        try:
            for _ in range(MAX_ATTEMPT_COUNT):
                try:
                    return worker.submit(_train_in_local_worker, net, threads).result()
                except BrokenProcessPool:
                    if self._is_terminated.is_set():
                        raise
                    worker = self._start_worker()
            raise RunError(f"its process died {MAX_ATTEMPT_COUNT} times; it may need more memory")
        finally:
            self._idle_workers.put(worker)

    def terminate_workers(self) -> None:
        """Make every worker process exit, which ends any call of `train_network`."""
        self._is_terminated.set()
        self._parent_pipe_writer.close()

    def join_workers(self) -> None:
        while not self._idle_workers.empty():
            self._idle_workers.get().shutdown()

    def _start_worker(self) -> ProcessPoolExecutor:
        initargs = (self._parent_pipe_reader,)
        worker = ProcessPoolExecutor(1, self._context, _initialize_worker, initargs)
        # Sent as an initializer argument, the dataset would block us if the process died early.
        worker.submit(_set_worker_dataset, self._dataset)
        return worker


def _execute_locally(
    nets: dict[str, Net], dataset: Dataset, job_count: int, threads: int
) -> RunOutcomes:
    load_kernels()  # any compilation happens once, in the process that can log it
    pool = _LocalWorkerPool(dataset, job_count)
    dispatcher = ThreadPoolExecutor(job_count)
    try:
        names = {
            dispatcher.submit(pool.train_network, net, threads): name for name, net in nets.items()
        }
        for future in as_completed(names):
            yield names.pop(future), future.exception() or future.result()
    finally:
        dispatcher.shutdown(wait=False, cancel_futures=True)
        pool.terminate_workers()
        dispatcher.shutdown()
        pool.join_workers()


def _initialize_worker(parent_pipe_reader: Connection) -> None:
    """Make this process exit when the parent's end of the pipe closes, even if it was killed."""

    def exit_with_parent() -> None:
        parent_pipe_reader.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _set_worker_dataset(dataset: Dataset) -> None:
    global _worker_dataset
    _worker_dataset = dataset


def _train_in_local_worker(net: Net, threads: int) -> FitResult:
    assert _worker_dataset is not None
    return train_on_dataset(net, _worker_dataset, resolve_thread_count(threads))


def _execute_on_cluster(
    nets: dict[str, Net], dataset: Dataset, address: str, threads: int
) -> RunOutcomes:
    with require_extra("cluster"):
        import distributed

    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client, warnings.catch_warnings():
        _validate_cluster(client, address)
        warnings.filterwarnings("ignore", "Sending large graph")
        # Unlike scattered data, a task's result is recomputed if the workers that hold it die.
        # Each worker fetches it once.
        dataset_future = client.submit(pickle.loads, pickle.dumps(dataset), pure=False)
        names = {}
        for name, net in nets.items():
            arguments = (pickle.dumps(net), dataset_future, threads)
            names[client.submit(_train_in_cluster_worker, *arguments, pure=False)] = name
        for future in distributed.as_completed(names, loop=client.loop):
            if future.cancelled():
                raise RunError(f"lost the scheduler at {address}; run the sweep again to resume")
            yield names.pop(future), future.exception() or future.result()


def _validate_cluster(client: "Client", address: str) -> None:
    """Wait for a worker, and require this release on the workers and on the scheduler.

    The scheduler needs it because it unpickles each task.
    """

    def get_installed_release() -> str:  # nested, so it is pickled by value and needs no mnistlm
        import importlib.util

        if importlib.util.find_spec("mnistlm") is None:
            return "no mnistlm"
        package = importlib.import_module("mnistlm")
        return f"mnistlm {getattr(package, '__version__', '0.2 or older')}"

    _validate_release(f"the scheduler at {address}", client.run_on_scheduler(get_installed_release))
    if not client.nthreads():
        logger.warning(f"The cluster at {address} has no workers yet. Waiting for one to join.")
        client.wait_for_workers(1)
    for worker_address, release in client.run(get_installed_release).items():
        _validate_release(f"the worker at {worker_address}", release)


def _validate_release(node_description: str, release: str) -> None:
    expected = f"mnistlm {__version__}"
    if release != expected:
        raise InputError(f"{node_description} has {release}; install {expected} there")


def _train_in_cluster_worker(pickled_net: bytes, dataset: Dataset, threads: int) -> FitResult:
    """The network is pickled because Dask would traverse a dataclass in search of tasks."""
    return train_on_dataset(pickle.loads(pickled_net), dataset, resolve_thread_count(threads))
