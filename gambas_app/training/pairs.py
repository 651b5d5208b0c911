"""Training pairs, and the files in which they are kept for later runs."""

from dataclasses import dataclass
from pathlib import Path

from gambas_app.bids.index import Scan

CACHE_NAME_LENGTH = 24  # characters of the key


@dataclass(frozen=True)
class TrainingPair:
    """The scans of one pair. With no `low_field` scan, one is simulated from `high_field`."""

    low_field: list[Scan]
    high_field: Scan
    input_hashes: dict[Path, str]
    key: str  # of everything that its files depend on
    cache_directory: Path

    @property
    def scan(self) -> Scan:
        """The scan that names the pair and gives its age."""
        return (self.low_field or [self.high_field])[0]

    @property
    def cache_name(self) -> str:
        """The stem of its files, by which checkpoints know it too."""
        return self.key[:CACHE_NAME_LENGTH]

    @property
    def images_path(self) -> Path:
        """The input and the target, as (2, i, j, k) in RAS order."""
        return self.cache_directory / f"{self.cache_name}.npy"

    @property
    def regions_path(self) -> Path:
        """0 outside the field of view that both scans cover, 1 inside it, 2 inside the brain."""
        return self.cache_directory / f"{self.cache_name}.npz"
