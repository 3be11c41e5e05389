"""Executes tuning trials and runs on threads of this process, or through joblib in local processes or on Ray."""

import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib

from gradcast import plugins
from gradcast.config import Settings
from gradcast.distributed.runtime import is_distributed
from gradcast.errors import InputError, require_extra
from gradcast.native.simd import round_up
from gradcast.native.threads import get_core_count, map_concurrently
from gradcast.training.context import BacktestContext
from gradcast.training.dataset import EncodedDataset, SpillDirectory

logger = logging.getLogger("gradcast")
_STEP_OVERHEAD_IDS = 50_000  # the fixed cost of a step, expressed in feature ids
_MIN_PARALLEL_IDS = 60_000_000  # over all runs; below this, starting processes costs more than it saves
_MEMORY_BUDGET_BYTES = 4 << 30  # for the default number of processes
_IDLE_PROCESS_BYTES = 300 << 20
_MODELS_PER_RUN = 8  # the most that a default policy holds
_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # v2 and v1
_worker_contexts: dict[str, BacktestContext] = {}  # a worker's cache, by executor id


@dataclass(frozen=True)
class ExecutorConfig:
    jobs: int | None = None  # None: chosen from the core count and the dataset's size
    ray_address: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"--jobs is {self.jobs}; expected 1 or more")
        if is_distributed() and (self.ray_address or (self.jobs or 1) > 1):
            raise InputError("under torchrun every run uses all the ranks; omit --jobs and --ray")


@dataclass(frozen=True)
class RayPlan:
    worker_count: int  # tasks that run at a time
    thread_count: int  # of each task
    actor_cpus: int  # reserved by each actor


def plan_ray_actors(node_cpus: Sequence[int], job_count: int, thread_count: int) -> RayPlan:
    """Cap `job_count` and `thread_count` to the cluster, because Ray's pool waits until every actor is scheduled.

    Args:
        node_cpus: The CPU count of each live node. An actor's CPUs must all be on one node.
        job_count: The requested number of concurrent tasks.
        thread_count: The requested number of threads of each.
    """
    if sum(node_cpus) < 2:
        raise InputError(f"--ray needs at least 2 CPUs, but the cluster has {sum(node_cpus)}; add nodes, or omit --ray")
    thread_count = min(thread_count, max(node_cpus))
    capacity = sum(cpu_count // thread_count for cpu_count in node_cpus)
    # joblib runs a pool of one in this process, so there are at least two actors. If only one task fits, they share.
    actor_cpus = thread_count if capacity > 1 else thread_count // 2
    return RayPlan(min(job_count, capacity), thread_count, actor_cpus)


class TaskExecutor(ExitStack):
    """A context manager: the workers start with the first task and stop on exit."""

    def __init__(
        self, context: BacktestContext, settings: Settings, run_count: int = 1, config: ExecutorConfig | None = None
    ) -> None:
        super().__init__()
        config = config or ExecutorConfig(jobs=1)
        self.context = context
        self._ray = _connect_to_ray(config.ray_address) if config.ray_address else None
        if self._ray:
            node_cpus = [int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes() if node["Alive"]]
            self._ray_plan = plan_ray_actors(node_cpus, config.jobs or max(1, run_count), settings.threads or 1)
            self._thread_count = self._ray_plan.thread_count
            self.worker_count = self._ray_plan.worker_count
            if self.worker_count < (config.jobs or 0) or self._thread_count < (settings.threads or 0):
                message = "The Ray cluster has %d CPUs, so using --jobs %d --threads %d."
                logger.warning(message, sum(node_cpus), self.worker_count, self._thread_count)
        else:
            self.worker_count = config.jobs or _choose_process_count(context.dataset, settings, run_count)
            self._thread_count = max(1, get_core_count(settings.threads) // self.worker_count)
        self.uses_workers = self.worker_count > 1 or bool(self._ray)
        if not (self.uses_workers or config.jobs):
            self.worker_count = _choose_thread_count(context.dataset, settings, run_count)
        self.shares_filesystem = not self._ray
        self._entry_point: Callable[..., Any] | None = None

    def map_tasks(self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Yield each task's index and `function(context, *task)` in order of completion. `task[0]` is its settings."""
        if not self.uses_workers:
            local_calls = [partial(function, self.context, *task) for task in tasks]
            if self.worker_count > 1 and all(_is_thread_safe(task[0]) for task in tasks):
                yield from self.enter_context(closing(map_concurrently(local_calls, self.worker_count)))
            else:
                yield from ((index, call()) for index, call in enumerate(local_calls))
            return
        if tasks and not self._entry_point:
            self._start_workers()
        calls = [
            joblib.delayed(self._entry_point)(index, function, settings.replace(threads=self._thread_count), *rest)
            for index, (settings, *rest) in enumerate(tasks)
        ]
        # Ray's backend returns no result until all are ready, so it gets one task per worker at a time.
        batch_size = self.worker_count if self._ray else len(calls) or 1
        for start in range(0, len(calls), batch_size):
            yield from self._parallel(calls[start : start + batch_size])

    def _start_workers(self) -> None:
        """Start the pool. The context is copied with `replace`, so that its cached properties are not sent."""
        options: dict[str, Any] = {"n_jobs": max(self.worker_count, 2), "batch_size": 1, "max_nbytes": None}
        if self._ray:
            dataset = self.context.dataset.upload_spilled_steps(_upload_to_ray)
            load_context = _upload_to_ray(replace(self.context, dataset=dataset))
            self.enter_context(joblib.parallel_config("ray", ray_remote_args={"num_cpus": self._ray_plan.actor_cpus}))
        else:
            directory = SpillDirectory()
            self.callback(directory.delete_files)
            load_context = directory.spill("context", replace(self.context))
            options |= {"backend": "loky", "return_as": "generator_unordered"}
        self._entry_point = partial(_execute_task, uuid.uuid4().hex, load_context, dict(plugins.REGISTERED_OBJECTS))
        self._parallel = self.enter_context(joblib.Parallel(**options))


def _choose_process_count(dataset: EncodedDataset, settings: Settings, run_count: int) -> int:
    """Processes help where periods are too small to occupy several threads. Each holds a copy of the dataset."""
    if not (dataset.is_in_memory and _is_worth_parallelizing(dataset, settings, run_count)):
        return 1
    process_bytes = _IDLE_PROCESS_BYTES + 12 * dataset.id_count + _estimate_run_bytes(dataset, settings)
    return max(1, min(get_core_count(settings.threads), run_count, _MEMORY_BUDGET_BYTES // process_bytes))


def _choose_thread_count(dataset: EncodedDataset, settings: Settings, run_count: int) -> int:
    """Return how many runs share this process. Unlike the threads of one run, they never synchronize within a step."""
    if not _is_worth_parallelizing(dataset, settings, run_count):
        return 1
    max_run_count = _get_memory_limit_bytes() // 2 // _estimate_run_bytes(dataset, settings)
    return max(1, min(get_core_count(settings.threads), run_count, max_run_count))


def _is_worth_parallelizing(dataset: EncodedDataset, settings: Settings, run_count: int) -> bool:
    id_count = run_count * (dataset.id_count + _STEP_OVERHEAD_IDS * len(dataset))
    return id_count >= _MIN_PARALLEL_IDS and not is_distributed() and settings.device != "cuda"


def _estimate_run_bytes(dataset: EncodedDataset, settings: Settings) -> int:
    last_period = dataset[len(dataset) - 1].period
    row_bytes = (12 if settings.optimizer == "adam" else 8) * round_up(settings.dim) + 16
    model_bytes = (last_period.table_size if last_period else 0) * row_bytes
    return _MODELS_PER_RUN * (model_bytes + 4 * max(1, *dataset.id_counts))  # a window holds a period for each model


def _get_memory_limit_bytes() -> int:
    """Return the size of physical memory, or the container's limit if that is lower."""
    if sys.platform == "win32":
        return 2 * _MEMORY_BUDGET_BYTES
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # the file is absent, or holds "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _is_thread_safe(settings: Settings) -> bool:
    """Users' classes may have global state, and torch has a global random generator."""
    uses_torch = settings.has_torch_tower or settings.policy.startswith("asmg")
    return not (uses_torch or plugins.is_import_path(settings.policy))


def _connect_to_ray(address: str) -> Any:
    with require_extra("ray", "--ray"):
        import ray
        from ray.util.joblib import register_ray
    if not ray.is_initialized():
        try:
            ray.init(address, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f'--ray "{address}": cannot connect to the cluster: {error}') from None
    register_ray()
    return ray


def _upload_to_ray(value: Any) -> Callable[[], Any]:
    """Upload as bytes: Ray's arrays are read-only, and Numba would recompile every kernel for that array type."""
    import ray.cloudpickle

    return partial(_download_from_ray, ray.put(ray.cloudpickle.dumps(value)))


def _download_from_ray(reference: Any) -> Any:
    import ray

    return pickle.loads(ray.get(reference))


def _execute_task(
    executor_id: str, load_context: Callable[[], BacktestContext], objects: dict[str, Any], index: int, *call: Any
) -> tuple[int, Any]:
    """Run in a worker, which loads the context and the registered `objects` only for its first task of an executor."""
    if executor_id not in _worker_contexts:
        _worker_contexts.clear()
        plugins.REGISTERED_OBJECTS.update(objects)
        _worker_contexts[executor_id] = load_context()
    function, *task = call
    return index, function(_worker_contexts[executor_id], *task)
