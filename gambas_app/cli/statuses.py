"""The line that counts a run's results."""

from collections import Counter
from collections.abc import Iterable

from gambas_app.bids.results import ScanResult


def format_status_counts(results: Iterable[ScanResult]) -> str:
    """Return the number of `results` with each status, such as "3 done, 1 failed"."""
    counts = Counter(result.status for result in results)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
