"""The interface of an import: its options, and the receiver of its outcomes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gambas_app.bids.importing.series import Series
from gambas_app.bids.sidecars import get_series_name

Outcome = Literal["add", "known", "skip", "fail", "check"]


@dataclass(frozen=True)
class ImportOptions:
    """An import of `source` into the dataset at `root`."""

    source: Path
    root: Path
    key_path: Path
    id_table_path: Path | None = None
    site: str | None = None
    flywheel_layout: bool = False
    dry_run: bool = False


@dataclass
class Reporter:
    """Counts outcomes, and passes them to `on_outcome`.

    `track_progress` takes a phase's title and items, and yields the items.
    """

    on_outcome: Callable[[Outcome, str], None]
    track_progress: Callable[[str, Sequence[Any]], Iterable[Any]]
    counts: Counter[Outcome] = field(default_factory=Counter)

    def report(self, outcome: Outcome, message: str) -> None:
        """Report one `outcome`."""
        self.counts[outcome] += 1
        self.on_outcome(outcome, message)

    def report_series(self, outcome: Outcome, series: Series, message: str) -> None:
        """Report the `outcome` of `series`, with its path and name."""
        name = get_series_name(series.header)
        self.report(outcome, f"{series.path}{f' ({name})' if name else ''}: {message}")
