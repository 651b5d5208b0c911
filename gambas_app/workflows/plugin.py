"""The Nipype plugin for one machine. Unlike MultiProc, it survives a killed worker."""

import gc
import multiprocessing
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from nipype.pipeline.plugins import MultiProcPlugin

from gambas_app.interfaces.sinks import DerivativesSink
from gambas_app.processes import exit_with_parent

START_METHOD = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
WORKER_KILLED = "The worker was killed."


class WorkerPool:
    """A pool of single-process executors, since one dead worker breaks its whole executor."""

    def __init__(self) -> None:
        self._workers: list[tuple[ProcessPoolExecutor, Future]] = []

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """Run `function` with `arguments` in the first idle worker, or in a new one."""
        for index, (executor, previous) in enumerate(self._workers):
            if previous.done():
                try:
                    self._workers[index] = executor, executor.submit(function, *arguments)
                    return self._workers[index][1]
                except BrokenProcessPool:
                    del self._workers[index]
                    return self.submit(function, *arguments)
        context = multiprocessing.get_context(START_METHOD)
        executor = ProcessPoolExecutor(1, context, exit_with_parent)
        self._workers.append((executor, executor.submit(function, *arguments)))
        return self._workers[-1][1]

    def shutdown(self) -> None:
        """Wait for every worker to exit."""
        for executor, _ in self._workers:
            executor.shutdown()


class LocalPlugin(MultiProcPlugin):
    """MultiProc in which a killed worker fails only its own node, and scans finish in order."""

    def __init__(self, plugin_args: dict[str, Any]) -> None:
        super().__init__(plugin_args | {"mp_context": START_METHOD, "raise_insufficient": False})
        self.pool = WorkerPool()  # in place of an executor that has started no process

    def run(self, *arguments: Any, **options: Any) -> None:
        """Run a graph. MultiProc collects garbage before each submission, so exempt what exists."""
        gc.freeze()
        try:
            super().run(*arguments, **options)
        finally:
            gc.unfreeze()

    def _send_procs_to_workers(self, *arguments: Any, **options: Any) -> None:
        started_count = self.proc_done.sum()
        super()._send_procs_to_workers(*arguments, **options)
        if self.proc_done.sum() == started_count:  # nothing can start until a node has finished
            futures = [self._task_obj[taskid] for taskid, _ in self.pending_tasks]
            wait(futures, return_when=FIRST_COMPLETED)

    def _async_callback(self, future: Future) -> None:
        """`_get_result` reads the future itself."""

    def _get_result(self, taskid: int) -> dict[str, Any] | None:
        future = self._task_obj[taskid]
        if not future.done():
            return None
        if error := future.exception():
            cause = WORKER_KILLED if isinstance(error, BrokenProcessPool) else str(error)
            return {"result": None, "traceback": [cause]}
        return future.result()

    def _sort_jobs(self, jobids: Any, scheduler: Any = None) -> list[int]:
        # Early scans go first, so that their work files can be deleted. Within a scan, sinks
        # go first, then nodes with several threads, which single-threaded ones would keep waiting.
        def get_priority(index: int) -> tuple[str, bool, int, int]:
            node = self.procs[index]
            is_sink = isinstance(node.interface, DerivativesSink)
            return node.fullname.split(".")[1], not is_sink, -node.n_procs, index

        return sorted(jobids, key=get_priority)
