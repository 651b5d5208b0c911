"""Run independent single-step workflows, such as training pairs or templates."""

from collections.abc import Callable, Mapping, Sequence
from itertools import batched, count
from pathlib import Path
from typing import Any, NamedTuple

from nipype.pipeline.engine import Node, Workflow

from gambas_app.derivatives.store import DerivativeStore, Step, collect_derivatives
from gambas_app.interfaces.sinks import DerivativesSink
from gambas_app.resources import Resources
from gambas_app.workflows.runner import NodeId, open_runner
from gambas_app.workflows.steps import connect_sink, set_inputs

_ITEMS_PER_GRAPH = 256
_SINK_NAME = "sink"


class BatchItem(NamedTuple):
    """A `step`, computed by the workflow of `factory` from `inputs`, and stored in `store`."""

    store: DerivativeStore
    step: Step
    factory: Callable[[], Workflow]
    inputs: Mapping[str, Any]
    destinations: Mapping[str, Path]  # by output field


def run_pending_items(
    items: Sequence[BatchItem], resources: Resources, progress: Callable[[int, int], None]
) -> dict[str, str]:
    """Run the `items` that have no current derivatives, and return the errors by step name.

    `progress` receives the number of finished items and the total. No failure is recorded, so the
    next run tries it again.
    """
    pending = [item for item in items if not collect_derivatives(item.store, [item.step])]
    if not pending:
        return {}
    errors, finished_counts = {}, count(1)

    def report_node(node: NodeId) -> None:
        if node.name == _SINK_NAME:
            progress(next(finished_counts), len(pending))

    with open_runner(resources, pending[0].store.output_directory) as runner:
        for batch in batched(pending, _ITEMS_PER_GRAPH, strict=False):
            workflows = [
                _init_item_wf(item, f"item_{index:03}") for index, item in enumerate(batch)
            ]
            for node, failure in runner.run_workflows(workflows, report_node).items():
                cause = (
                    failure.traceback.strip().splitlines()[-1]
                    if failure.traceback
                    else failure.message
                )
                errors[batch[node.workflow_index].step.name] = cause
    return errors


def _init_item_wf(item: BatchItem, name: str) -> Workflow:
    workflow, step_workflow = Workflow(name), item.factory()
    set_inputs(step_workflow, item.inputs)
    sink = Node(DerivativesSink(item.store, [item.step], item.destinations), _SINK_NAME)
    connect_sink(workflow, step_workflow, sink, item.step)
    return workflow
