"""result.json: everything known about one scan. Reports and tables are built from it."""

import operator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError

from gambas_app.bids.ages import Age
from gambas_app.bids.derivatives import DerivativePaths
from gambas_app.bids.index import Scan
from gambas_app.errors import DataError
from gambas_app.files import read_json, update_text

FORMAT_VERSION = 1
RESULT_FILENAME = "result.json"

# The images of a scan. Any other method is a name given to --compare.
UNENHANCED, ENHANCED, HIGH_FIELD = "unenhanced", "enhanced", "highfield"
SYNTHSEG_SUFFIX = "-synthseg"  # appended to a method, it names the further labels of its image
# The label maps of the low-field scan, each with the name of its file in the workflows.
OWN_LABELS = {
    method + suffix: f"{method}{suffix.replace('-', '_')}_labels_file"
    for suffix in ("", SYNTHSEG_SUFFIX)
    for method in (UNENHANCED, ENHANCED)
}

Status = Literal["done", "flagged", "incomplete", "stale", "failed", "skipped", "missing"]
RatingValue = Literal["pass", "fail"]
ScoreTable = dict[str, dict[str, float | None]]  # by region, then by metric


def is_synthseg(segmenter: str | None) -> bool:
    """Return whether `segmenter`, a `seg-` entity, names a version of SynthSeg."""
    return segmenter not in (None, "unet", "atlas")


class NewerFormatError(DataError):
    """A later release wrote the result, so it must be neither read nor replaced."""


class LabelResult(BaseModel):
    """The volumes and scores of one segmenter's labels of an image."""

    segmenter: str | None = None
    volumes_mm3: dict[str, float | None] = {}  # None: the segmenter has no label for it
    doubtful_regions: list[str] = Field(default=[], exclude_if=operator.not_)  # tissue groups
    label_scores: ScoreTable = {}
    # What labelled the reference scan, if it was another segmenter, as for a T1w.
    reference_segmenter: str | None = Field(default=None, exclude_if=operator.not_)

    @property
    def comparison(self) -> str:
        """The segmenters behind `label_scores`, such as "unet" or "unet vs synthseg"."""
        return " vs ".join(filter(None, (self.segmenter, self.reference_segmenter)))


class MethodResult(LabelResult):
    """The volumes and scores of one of a scan's images."""

    image_scores: ScoreTable = {}
    # The further labels of `--segmenter auto`.
    synthseg: LabelResult | None = Field(default=None, exclude_if=operator.not_)


class Labeling(NamedTuple):
    """The `result` of one segmenter for the image of `method`. Its flags start with `name`."""

    method: str
    name: str
    result: LabelResult


class ScanResult(BaseModel):
    """The content of result.json. The field names are the file's keys."""

    format_version: int = FORMAT_VERSION
    source: str
    subject: str
    session: str | None
    status: Status
    problems: list[str] = []  # why it failed, is incomplete or was skipped
    # Why a result with images does not count at present. Its status is then stale or skipped.
    suspended_because: str | None = Field(default=None, exclude_if=lambda value: value is None)
    flags: dict[str, str] = {}
    notes: list[str] = []
    fused_with: list[str] = []
    site: str | None = None
    age: Age | None = None
    age_by_size_months: float | None = None
    partner: str | None = None  # the reference scan
    gap_days: float | None = None
    provenance: dict[str, Any] = {}  # the model, template and version
    quality: dict[str, float | None] = {}
    methods: dict[str, MethodResult] = {}
    seen_in_training: bool = False
    figures: list[str] = []  # file names, in the same directory
    # From qc_ratings.tsv, which only `group` reads. It is not stored here.
    rating: RatingValue | None = Field(default=None, exclude=True)

    @classmethod
    def from_scan(cls, scan: Scan, status: Status, *problems: str) -> Self:
        """Return a result for `scan` with `status` and `problems`, and no measurements."""
        return cls(
            source=scan.name,
            subject=scan.subject,
            session=scan.session,
            status=status,
            problems=list(problems),
            site=scan.site,
            age=scan.table_metadata.age,
        )

    @property
    def has_images(self) -> bool:
        """Whether the scan was enhanced, whatever its status is now."""
        return bool(self.provenance)

    @property
    def messages(self) -> list[str]:
        """Every reason for the status: the suspension, the problems, then the flags."""
        return [*filter(None, [self.suspended_because]), *self.problems, *self.flags.values()]

    def list_labelings(self) -> list[Labeling]:
        """Return each image's labels, then the further ones."""
        items = self.methods.items()
        return [
            *(Labeling(method, method, each) for method, each in items if each.segmenter),
            *(
                Labeling(method, method + SYNTHSEG_SUFFIX, each.synthseg)
                for method, each in items
                if each.synthseg
            ),
        ]

    def with_suspension(self, status: Status, reason: str) -> Self:
        """Return a copy that keeps every measurement, but has `status` because of `reason`."""
        return self.model_copy(update={"status": status, "suspended_because": reason})

    def without_suspension(self) -> Self:
        """Return a copy of a result with images, with the status that its own checks give it."""
        status = "incomplete" if self.problems else "flagged" if self.flags else "done"
        return self.model_copy(update={"status": status, "suspended_because": None})

    def to_text(self) -> str:
        """Return the content of result.json."""
        return self.model_dump_json(indent=1)


def get_result_path(output_directory: Path, source: str) -> Path:
    """Return the result.json in `output_directory` of the scan named `source`."""
    return DerivativePaths(output_directory, source).record_directory / RESULT_FILENAME


def list_result_files(output_directory: Path, subject: str = "*") -> list[Path]:
    """Return every result.json in `output_directory`, or those of `subject`."""
    return sorted(output_directory.glob(f"sub-{subject}/records/*/{RESULT_FILENAME}"))


def write_result(result: ScanResult, output_directory: Path) -> None:
    """Write `result` into `output_directory`. The caller holds the scan's lock."""
    update_text(get_result_path(output_directory, result.source), result.to_text())


def read_result(path: Path) -> ScanResult:
    """Read the result.json at `path`, or raise `DataError`."""
    content = read_json(path)
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise NewerFormatError(f"{path}: has a newer format. Upgrade gambas-bids to read it.")
    try:
        return ScanResult.model_validate(content)
    except ValidationError as error:
        raise DataError(f"{path}: is damaged. Run `participant` again.") from error


def find_result(path: Path) -> ScanResult | None:
    """Read the result.json at `path`; None if it is absent or damaged, and so must be written."""
    try:
        return read_result(path)
    except NewerFormatError:
        raise
    except DataError:
        return None
