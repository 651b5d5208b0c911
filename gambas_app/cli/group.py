"""`gambas-bids BIDS OUT group`."""

from argparse import Namespace

from gambas_app.bids.derivatives import check_output_directory
from gambas_app.cli.options import build_config
from gambas_app.cli.progress import console
from gambas_app.cli.statuses import format_status_counts
from gambas_app.derivatives.group import collect_results
from gambas_app.workflows.group import read_group_inputs, summarize_study


def run_level(arguments: Namespace) -> int:
    """Summarise the study that `arguments` select, and return the exit status."""
    config = build_config(arguments)
    check_output_directory(config.selection.root, config.output_directory)
    collected = collect_results(
        config.selection, config.output_directory, config.resources.core_count
    )
    counts = format_status_counts(collected.results)
    inputs = (collected, config.selection, config.output_directory, arguments.group_by)
    if arguments.dry_run:
        read_group_inputs(*inputs)
        print(
            f"{len(collected.results)} results in {config.output_directory} would be summarised: {counts}."
        )
        return 0
    page, rated_count, lapsed_sources = summarize_study(*inputs)
    console.print(f"{counts}; {rated_count} rated.")
    for source in lapsed_sources:
        console.print(f"{source}: has changed, so its rating has lapsed. Rate it again in qc.html.")
    if any(result.status in ("stale", "missing") for result in collected.results):
        console.print(
            "Stale and missing scans are in no summary. The report gives each one's cause."
        )
    if page.parent != config.output_directory:
        console.print("This is a subset, so the whole study's tables are left as they are.")
    console.print(f"Group report{' on a subset' if collected.is_subset else ''}: {page}")
    return 0
