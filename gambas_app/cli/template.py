"""`gambas-bids BIDS OUT template`."""

from argparse import Namespace

from gambas_app.bids.derivatives import check_output_directory
from gambas_app.cli.options import build_config
from gambas_app.cli.progress import ProgressBar, console
from gambas_app.workflows.template import DEFAULT_AGE_BINS, build_templates, plan_age_bins


def run_level(arguments: Namespace) -> int:
    """Build templates from the scans that `arguments` select, and return the exit status."""
    config = build_config(arguments)
    check_output_directory(config.selection.root, config.output_directory)
    bins, excluded = plan_age_bins(config.selection, arguments.age_bins or DEFAULT_AGE_BINS)
    for age_bin in bins:
        console.print(f"{age_bin.title}: {len(age_bin.scans)} scans")
    if not arguments.dry_run:
        with ProgressBar("Building templates") as bar:
            directory, unusable = build_templates(bins, config, bar.update)
        excluded |= unusable
        console.print(f"Use them with: --template {directory}")
    for name, reason in excluded.items():
        console.print(f"left out: {name}: {reason}")
    return 0
