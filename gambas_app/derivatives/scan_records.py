"""The store of one scan, and changes to its status that leave its derivatives alone."""

from pathlib import Path

from gambas_app.bids.derivatives import DerivativePaths
from gambas_app.bids.index import Scan
from gambas_app.bids.results import (
    ENHANCED,
    UNENHANCED,
    ScanResult,
    Status,
    find_result,
    get_result_path,
    write_result,
)
from gambas_app.derivatives.store import DerivativeStore, get_step_name
from gambas_app.errors import UsageError
from gambas_app.files import hash_file
from gambas_app.versions import StepKind


def open_scan_store(output_directory: Path, source: str) -> DerivativeStore:
    """Return the store in `output_directory` of the scan named `source`."""
    return DerivativeStore(
        output_directory, DerivativePaths(output_directory, source).record_directory
    )


def get_image_step_name(method: str) -> str:
    """Return the name of the step that makes the image of `method`."""
    own_steps = {UNENHANCED: StepKind.PREPROCESS, ENHANCED: StepKind.ENHANCE}
    return str(own_steps.get(method) or get_step_name(StepKind.COREGISTER, method))


def record_unprocessed(output_directory: Path, scan: Scan, status: Status, reason: str) -> None:
    """Record that `scan` has `status`, failed or skipped, for `reason`.

    If it has a result with images, that stays whole, and a failure makes it stale.
    """
    with open_scan_store(output_directory, scan.name).lock_directory():
        result = find_result(get_result_path(output_directory, scan.name))
        if not (result and result.has_images):
            write_result(ScanResult.from_scan(scan, status, reason), output_directory)
        elif status == "failed":
            write_result(result.with_suspension("stale", reason), output_directory)


def record_suspension(
    output_directory: Path, source: str, suspension: tuple[Status, str] | None
) -> None:
    """Give the result of the scan named `source` the (status, reason) `suspension`, or lift it."""
    with open_scan_store(output_directory, source).lock_directory():
        result = find_result(get_result_path(output_directory, source))
        if result and result.has_images:
            updated = (
                result.with_suspension(*suspension) if suspension else result.without_suspension()
            )
            write_result(updated, output_directory)


def discard_placeholder(output_directory: Path, source: str) -> None:
    """Delete the failed or skipped result of `source`, which is no longer an excluded scan."""
    path = get_result_path(output_directory, source)
    if (result := find_result(path)) and not result.has_images:
        path.unlink(missing_ok=True)


def check_same_source(output_directory: Path, scan: Scan) -> None:
    """Raise `UsageError` if `output_directory` has results of another scan with `scan`'s name.

    Two datasets may both have a sub-01, whereas a copy of a study has the same scan.
    """
    store = open_scan_store(output_directory, scan.name)
    record = store.read_record(StepKind.PREPROCESS)
    recorded_path = Path(record.values["source"]) if record else scan.path
    both_exist = recorded_path != scan.path and recorded_path.is_file() and scan.path.is_file()
    if both_exist and hash_file(recorded_path) != hash_file(scan.path):
        raise UsageError(
            f"{scan.path}: has the name of {recorded_path}, a different scan whose results are in "
            f"{output_directory}. Give each dataset its own output directory, or delete "
            f"{store.record_directory.parents[1]}."
        )
