"""Run workflows on this machine or on a cluster, and explain their failures."""

import gc
import logging
import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nipype.pipeline.engine import Node, Workflow

from gambas_app.errors import GambasError, WriteError
from gambas_app.files import read_json
from gambas_app.interfaces.base import FAILURE_FILENAME, NodeFailure
from gambas_app.resources import Resources
from gambas_app.workflows.cluster import check_work_directory, get_plugin_class, get_result_timeout
from gambas_app.workflows.plugin import START_METHOD, WORKER_KILLED, LocalPlugin, WorkerPool
from gambas_app.workflows.work_directory import create_work_directory

_KILLED_MESSAGE = (
    "Its worker was killed, most likely for lack of memory. Run the same command again with a "
    "lower --nprocs or --mem, or with more memory."
)
_JOB_LOST_MESSAGE = (
    "Its cluster job ended without a result, most likely at its time or memory limit. Ask for "
    "more in --plugin-args, or raise job_finished_timeout there if the file system is slow, and "
    "run the same command again."
)
_PRELOADED_MODULES = ["gambas_app.workflows.preload"]

for _logger_name in ("nipype", "nipype.workflow", "nipype.interface", "nipype.utils"):
    logging.getLogger(_logger_name).setLevel(logging.CRITICAL)


class NodeId(NamedTuple):
    """A node of a run: the `index` of its workflow, and the `name` of that workflow's child."""

    workflow_index: int
    name: str


class _RunAborted(BaseException):
    """Nipype's loop would catch an Exception and carry on."""


class WorkflowRunner:
    """Runs workflows within `resources`, with Nipype's files in `directory`."""

    def __init__(self, resources: Resources, directory: Path) -> None:
        self.resources, self.directory = resources, directory
        # Workers are forked from a server that has imported, but never used, torch and ANTs.
        multiprocessing.get_context(START_METHOD).set_forkserver_preload(_PRELOADED_MODULES)
        self.plugin_args = read_json(resources.plugin_args) if resources.plugin_args else {}
        self.result_timeout = get_result_timeout(self.plugin_args, resources.plugin_args)
        self.plugin_class = LocalPlugin
        if not resources.is_local:
            self.plugin_class = get_plugin_class(resources.plugin)
            check_work_directory(directory)
            os.environ.setdefault("LOGNAME", "gambas")  # Nipype names its jobs after it

    def call_in_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return what `function` returns for `arguments` in a worker process."""
        pool = WorkerPool()
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise GambasError(f"Loading the models failed. {_KILLED_MESSAGE}") from error
        finally:
            _kill_workers()

    def run_workflows(
        self, workflows: Sequence[Workflow], on_success: Callable[[NodeId], None]
    ) -> dict[NodeId, NodeFailure]:
        """Run the independent `workflows`, and return the failures of their nodes.

        `on_success` is called for each node that succeeds. A failure stops only the nodes that
        depend on it, but a `WriteError` stops the run. Each workflow's files are deleted when all
        of its nodes have finished.
        """
        graph = Workflow("gambas", base_dir=str(self.directory))
        graph.add_nodes(workflows)
        indices = {workflow.name: index for index, workflow in enumerate(workflows)}
        remaining = [_count_nodes(workflow) for workflow in workflows]
        failed_nodes: dict[NodeId, Node] = {}

        def handle_status(node: Node, status: str) -> None:
            _, workflow_name, child_name, *_ = node.fullname.split(".")
            node_id = NodeId(indices[workflow_name], child_name)
            if status == "exception":
                failed_nodes[node_id] = node
                if (failure := _read_failure(node)) and failure.is_write_error:
                    raise _RunAborted(WriteError(failure.message))
            elif status == "end":
                on_success(node_id)
                remaining[node_id.workflow_index] -= 1
                if not remaining[node_id.workflow_index]:
                    shutil.rmtree(self.directory / graph.name / workflow_name, ignore_errors=True)

        gc.freeze()  # MultiProc collects garbage at every poll
        try:
            self._run_graph(graph, handle_status, lambda: bool(failed_nodes))
            return {node_id: self._explain_failure(node) for node_id, node in failed_nodes.items()}
        finally:
            gc.unfreeze()
            _kill_workers()
            shutil.rmtree(self.directory / graph.name, ignore_errors=True)

    def _run_graph(
        self,
        graph: Workflow,
        callback: Callable[[Node, str], None],
        has_failures: Callable[[], bool],
    ) -> None:
        resources = self.resources
        graph.config["execution"] = {
            "poll_sleep_duration": 0.02 if resources.is_local else 2,
            "job_finished_timeout": self.result_timeout,
            "create_report": "false",
            "local_hash_check": "false",
            "remove_unnecessary_outputs": "false",
        }
        arguments = {"status_callback": callback} | self.plugin_args
        if resources.is_local:
            limits = {"n_procs": resources.core_count, "memory_gb": resources.memory_limit_gb}
            arguments = limits | arguments
        plugin = self.plugin_class(plugin_args=arguments)
        # Nipype's crash report itself fails for a cluster job that left no result.
        plugin._report_crash = _keep_traceback
        try:
            graph.run(plugin)
        except _RunAborted as aborted:
            raise aborted.args[0] from None
        except OSError as error:
            raise _explain_error(str(error)) from error
        except RuntimeError as error:
            # Nipype ends by raising its nodes' errors, which the callback has seen already.
            if not has_failures():
                raise _explain_error(str(error)) from error

    def _explain_failure(self, node: Node) -> NodeFailure:
        if failure := _read_failure(node):
            return failure
        trace = node._traceback
        if trace == WORKER_KILLED:
            return NodeFailure(message=_KILLED_MESSAGE)
        if self.resources.is_local or "[Errno" in trace:
            raise _explain_error(trace)
        return NodeFailure(message=_JOB_LOST_MESSAGE)


@contextmanager
def open_runner(resources: Resources, output_directory: Path) -> Iterator[WorkflowRunner]:
    """Yield a runner for `resources`. A cluster's work files go into `output_directory` by default."""
    parent = resources.work_dir or (None if resources.is_local else output_directory / ".work")
    with create_work_directory(parent) as directory:
        yield WorkflowRunner(resources, directory)


def _count_nodes(workflow: Workflow) -> int:
    """Nipype removes the identity nodes before it runs a graph."""
    return sum(
        not name.endswith(("inputnode", "outputnode")) for name in workflow.list_node_names()
    )


def _keep_traceback(node: Node, result: dict[str, Any]) -> None:
    node._traceback = "".join(result["traceback"])


def _read_failure(node: Node) -> NodeFailure | None:
    try:
        return NodeFailure.model_validate_json(
            Path(node.output_dir(), FAILURE_FILENAME).read_bytes()
        )
    except (OSError, ValueError):
        return None


def _explain_error(trace: str) -> GambasError:
    cause = (trace.strip().splitlines() or ["an unknown error"])[-1].strip()
    if "[Errno" in trace:
        return WriteError(
            f"{cause}. Check the work directory's permissions and free space, or give another --work-dir."
        )
    return GambasError(f"The workflow stopped: {cause}. Please report this.")


def _kill_workers() -> None:
    for worker in multiprocessing.active_children():
        worker.kill()
