"""Progress and remaining time: a bar on a terminal, or periodic lines in a log."""

import time
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_INTERVAL_SECONDS = 15


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, min, h or days, according to its magnitude."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 72 * 3600 else f"{seconds / 86400:.0f} days"


class ProgressBar:
    """A context manager that reports progress on stderr under `title`.

    `expected_seconds` estimates the total duration until the measured rate outweighs it.
    """

    def __init__(self, title: str, expected_seconds: float = 0) -> None:
        self.title, self.expected_seconds = title, expected_seconds
        self.start_time = self.last_log_time = time.monotonic()
        self.initial_completed: float | None = 0.0 if expected_seconds else None
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[status]}", markup=False),
        )
        self.progress = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self.task_id = self.progress.add_task(title, total=None, status="")

    def __enter__(self) -> Self:
        self.progress.start()
        return self

    def __exit__(
        self,
        exc_type: type | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if console.is_terminal:
            self.progress.stop()

    def update(self, completed: float, total: float | None, detail: str = "") -> None:
        """Report `completed` of `total` units of work (None if unknown), followed by `detail`."""
        now, status = time.monotonic(), detail
        if self.initial_completed is None:  # exclude resumed work from the rate
            self.initial_completed, self.start_time = completed, now
        elif total:
            offset = self.initial_completed
            fraction = (completed - offset) / ((total - offset) or 1)
            # Weight the prior estimate like a measurement over 10 % of the work.
            prior_weight = 0.1 if self.expected_seconds else 1e-9
            weighted_seconds = now - self.start_time + prior_weight * self.expected_seconds
            total_seconds = weighted_seconds / (fraction + prior_weight)
            remaining = format_duration(total_seconds * (1 - fraction))
            status = f"{completed / total:.0%}, about {remaining} left. {detail}".strip()
        self.progress.update(self.task_id, completed=completed, total=total, status=status)
        if not console.is_terminal and now - self.last_log_time >= _LOG_INTERVAL_SECONDS:
            self.last_log_time = now
            console.print(f"{self.title}: {status}")
