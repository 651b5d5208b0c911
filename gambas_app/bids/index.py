"""Discovery of a subject's anatomical scans, and their classification by field strength."""

import hashlib
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from bids.layout import Config, parse_file_entities
from bids_validator import BIDSValidator
from pathspec import GitIgnoreSpec

from gambas_app.bids.annex import check_retrieved
from gambas_app.bids.names import explain_invalid_path
from gambas_app.bids.sidecars import FieldClass, classify_field_strength, read_inherited_metadata
from gambas_app.bids.subject_tables import ScanMetadata
from gambas_app.errors import DataError
from gambas_app.imaging.loading import load_volume, open_image
from gambas_app.imaging.scan import read_head_grid
from gambas_app.imaging.volume import Grid

Contrast = Literal["T2w", "T1w", "FLAIR"]

_PLANES = ("sagittal", "coronal", "axial")
_MIN_LOW_FIELD_SPACING_MM = 1.3


@dataclass(eq=False)
class Scan:
    """The image at `path` in the dataset at `root`, with its entities and metadata."""

    root: Path
    path: Path
    subject: str
    session: str | None
    entities: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    grid: Grid | None = None
    field_class: FieldClass | None = None
    is_field_guessed: bool = False  # `field_class` rests on the voxel size alone
    table_metadata: ScanMetadata = field(default_factory=lambda: ScanMetadata(None, None, {}))
    skip_reason: str | None = None  # the reason why it is not selected for processing
    error: str | None = None  # the reason why it is invalid

    @cached_property
    def name(self) -> str:
        """The POSIX path relative to `root`."""
        return self.path.relative_to(self.root).as_posix()

    @property
    def contrast(self) -> Contrast:
        """The suffix of the file name. A misnamed candidate counts as a T2w."""
        suffix = self.path.name.split(".")[0].rpartition("_")[2]
        return "T1w" if suffix == "T1w" else "FLAIR" if suffix == "FLAIR" else "T2w"

    @property
    def site(self) -> str | None:
        """The `site` column of the tables, or else the sidecar's `InstitutionName`."""
        site = self.table_metadata.columns.get("site") or self.metadata.get("InstitutionName")
        return str(site) if site else None

    def hash_voxels(self) -> str | None:
        """Return the SHA-256 of the voxel data in RAS order, or None if it is unreadable.

        The hash is invariant to renaming, recompression and header clean-up. It identifies
        training data, so it is also None for any `contrast` but T2w.
        """
        if self.contrast != "T2w":
            return None
        try:
            return hashlib.sha256(load_volume(self.path).reorient().data.tobytes()).hexdigest()
        except DataError:
            return None

    @property
    def plane(self) -> str:
        """The slice plane according to the affine, or "isotropic"."""
        assert self.grid is not None
        spacing = self.grid.spacing
        if spacing.max() < 1.3 * spacing.min():
            return "isotropic"
        return _PLANES[np.abs(self.grid.affine[:3, spacing.argmax()]).argmax()]


def list_subjects(root: Path) -> list[str]:
    """Return the sorted subject labels, without "sub-", of the dataset at `root`."""
    return sorted(path.name[4:] for path in root.glob("sub-*") if path.is_dir())


def parse_entities(path: Path | str) -> dict[str, Any]:
    """Return the BIDS entities in the file name of `path`, ignoring its directories."""
    return parse_file_entities(f"/{Path(path).name}", entities=_load_entity_patterns())


def find_scans(root: Path, subject: str) -> list[Scan]:
    """Return the T2w, T1w and FLAIR scans of `subject` under `root`, and misnamed candidates.

    An invalid file sets `error` or `skip_reason` on its own `Scan`, and does not affect the others.
    """
    scans, ignored = [], _read_bidsignore(root)
    for path in sorted(_find_images(root / f"sub-{subject}")):
        subdirectory = path.parts[len(root.parts) + 1]
        session = subdirectory[4:] if subdirectory.startswith("ses-") else None
        scan = Scan(root, path, subject, session)
        entities = parse_entities(path)
        is_bids = BIDSValidator.is_bids(f"/{scan.name}")
        if is_bids and entities.get("suffix") != scan.contrast:
            continue
        if ignored.match_file(scan.name):
            scan.skip_reason = "It matches a pattern in .bidsignore."
        elif not is_bids:
            scan.skip_reason = explain_invalid_path(scan.name)
        elif entities.get("part", "mag") != "mag":
            scan.skip_reason = "It is not a magnitude image."
        else:
            scan.entities = entities
            try:
                _load_scan_metadata(scan)
            except DataError as error:
                scan.error = str(error)
        scans.append(scan)
    return scans


def _read_bidsignore(root: Path) -> GitIgnoreSpec:
    check_retrieved(path := root / ".bidsignore")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
        return GitIgnoreSpec.from_lines(lines)
    except (OSError, ValueError) as error:
        raise DataError(
            f"{path}: cannot be read ({error}). Save it as UTF-8, with one .gitignore pattern a line."
        ) from error


def _find_images(directory: Path) -> list[Path]:
    """Walk `directory`. A `BIDSLayout` would make the cost per subject grow with the dataset."""
    paths = []
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            paths += _find_images(path)
        elif path.name.lower().endswith((".nii", ".nii.gz")) and (
            directory.name == "anat" or "t2" in path.name.lower()
        ):
            paths.append(path)
    return paths


def _load_scan_metadata(scan: Scan) -> None:
    scan.metadata = read_inherited_metadata(scan.root, scan.path, scan.entities)
    scan.field_class = classify_field_strength(scan.metadata)
    if scan.path.suffix == ".nii" and Path(f"{scan.path}.gz").exists():
        scan.skip_reason = "The .nii.gz of the same name is used."
    check_retrieved(scan.path)
    scan.grid = read_head_grid(open_image(scan.path))
    if scan.field_class is None:
        scan.field_class = "low" if has_low_field_voxels(scan.grid) else "high"
        scan.is_field_guessed = True


def has_low_field_voxels(grid: Grid) -> bool:
    """Return whether every voxel dimension of `grid` is at least 1.3 mm."""
    return bool(grid.spacing.min() >= _MIN_LOW_FIELD_SPACING_MM)


@cache
def _load_entity_patterns() -> list[Any]:
    return list(Config.load("bids").entities.values())
