"""`gambas-tools import`: its options, and its report."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence

from gambas_app.cli.common import parse_path
from gambas_app.errors import DataError, NothingToDoError


def add_import_options(parser: ArgumentParser) -> None:
    """Add the arguments of `gambas-tools import` to `parser`."""
    parser.add_argument(
        "source",
        type=parse_path,
        metavar="SOURCE",
        help="a directory or a zip file; it is only read",
    )
    parser.add_argument(
        "root", type=parse_path, metavar="BIDS", help="the dataset to create or to add to"
    )
    parser.add_argument(
        "--ids",
        type=parse_path,
        metavar="FILE",
        help="a TSV of patient_id and participant_id, and optionally site, birth_date and sex "
        "(default: number the subjects)",
    )
    parser.add_argument(
        "--key",
        type=parse_path,
        metavar="FILE",
        help="the private table that links study IDs to patients (default: BIDS_key.tsv, beside BIDS)",
    )
    parser.add_argument(
        "--site", metavar="NAME", help="the site of every scan in SOURCE (default: InstitutionName)"
    )
    parser.add_argument(
        "--flywheel-layout",
        action="store_true",
        help="paths end with SUBJECT/SESSION/ACQUISITION/FILE, which name the child and the session",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="convert and check every new series, but write nothing",
    )


def run_import(arguments: Namespace) -> int:
    """Run the import that `arguments` describe, and return the exit status."""
    from gambas_app.bids.importing.importer import import_export
    from gambas_app.bids.importing.options import ImportOptions, Outcome, Reporter
    from gambas_app.cli.progress import ProgressBar

    def print_outcome(outcome: Outcome, message: str) -> None:
        if outcome != "known":
            # Headers and file names may hold control characters and undecodable bytes.
            print(f"{outcome}:", "".join(c if c.isprintable() else "?" for c in message))

    def track_progress[T](title: str, items: Sequence[T]) -> Iterator[T]:
        with ProgressBar(title) as bar:
            for index, item in enumerate(items):
                bar.update(index, len(items))
                yield item

    root = arguments.root.resolve()
    options = ImportOptions(
        arguments.source.resolve(),
        root,
        (arguments.key or root.parent / f"{root.name}_key.tsv").resolve(),
        arguments.ids,
        " ".join((arguments.site or "").split()) or None,
        arguments.flywheel_layout,
        arguments.dry_run,
    )
    reporter = Reporter(print_outcome, track_progress)
    import_export(options, reporter)
    counts = reporter.counts
    print(
        f"{counts['add']} scans {'would be added' if options.dry_run else 'added'}, "
        f"{counts['known']} already imported, {counts['skip']} skipped, {counts['fail']} failed, "
        f"{counts['check']} to check."
    )
    if counts["add"] and not options.dry_run:
        print(
            f"The key is {options.key_path}. It identifies the children, and the next import needs "
            "it: back it up, and never share it."
        )
    if counts["fail"]:
        return DataError.exit_code
    return 0 if counts["add"] or counts["known"] else NothingToDoError.exit_code
