"""The options of one `gambas-bids` run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gambas_app.resources import Resources


@dataclass(frozen=True)
class Selection:
    """Which scans of the BIDS dataset at `root` to use, and how to read and pair them.

    `subjects` and `sessions` are labels, with or without their prefix; empty selects all.
    """

    root: Path
    subjects: tuple[str, ...] = ()
    sessions: tuple[str, ...] = ()
    filter_file: Path | None = None
    age_unit: str | None = None
    high_field_root: Path | None = None
    pairs_file: Path | None = None
    max_gap_days: float | None = None

    @property
    def session_labels(self) -> set[str]:
        """`sessions` without the `ses-` prefix."""
        return {label.removeprefix("ses-") for label in self.sessions}

    def includes_session(self, session: str | None) -> bool:
        """Return whether the session label `session` is selected."""
        return not self.sessions or session in self.session_labels


@dataclass(frozen=True)
class RunConfig:
    """The command line's options. For a method, "auto" and None follow settings.json."""

    selection: Selection
    output_directory: Path
    model: str = "auto"
    mamba_readout: Literal["published", "full"] | None = None
    template: str = "auto"
    segmenter: str = "auto"
    synthseg_weights: Path | None = None
    tiling: str | None = None
    planes: str | None = None
    output_spaces: tuple[str, ...] = ("aligned",)
    comparisons: dict[str, Path] = field(default_factory=dict)  # directories by method name
    engine: str = "fast"
    device: str = "auto"
    resources: Resources = field(default_factory=Resources)
