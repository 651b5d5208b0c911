"""Plan a run: which scans it uses, with which ages and references, and which it excludes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from gambas_app.bids.filters import Filters
from gambas_app.bids.flags import check_age_metadata, check_field_guesses
from gambas_app.bids.fusion import group_planes
from gambas_app.bids.index import Scan, find_scans, list_subjects
from gambas_app.bids.pairing import (
    Pairing,
    PairsTable,
    compute_gap_days,
    find_reference,
)
from gambas_app.bids.results import HIGH_FIELD
from gambas_app.bids.subject_tables import StudyTables, SubjectTables
from gambas_app.bids.tables import get_file_key
from gambas_app.config import Selection
from gambas_app.errors import DataError, InvalidStudyError, NothingToDoError, UsageError
from gambas_app.imaging.loading import has_handedness_conflict, open_image
from gambas_app.imaging.scan import Flags

RAW = "raw"  # the input dataset's name in BIDS URIs
FILTERED_MESSAGE = "The filter file excludes it."
GUESSED_HIGH_FIELD_MESSAGE = (
    "No sidecar states its field strength, and voxels under 1.3 mm may be high field or a "
    "reconstruction, so it is neither enhanced nor a reference. Add MagneticFieldStrength, or name "
    "it under low_field or high_field in --bids-filter-file."
)


class SubjectOptions(BaseModel):
    """The effect of the selection options on one subject, in a form that can be stored."""

    model_config = ConfigDict(frozen=True)

    format_version: int = 1
    age_unit: str | None = None
    high_field_directory: Path | None = None
    max_gap_days: float | None = None
    pairs: dict[str, str | None] = {}  # from --pairs: each scan's reference, by name
    field_classes: dict[str, Literal["low", "high"]] = {}  # a filter file's overrides, by URI
    filtered: tuple[str, ...] = ()  # the URIs of the scans that a filter file excluded


@dataclass
class ScanInputs:
    """The inputs of one result. The first source names it; any others are fused with it."""

    sources: list[Scan]
    pairing: Pairing
    flags: Flags

    @property
    def scan(self) -> Scan:
        """The first source."""
        return self.sources[0]

    @property
    def age_months(self) -> float | None:
        """The subject's age at the scan, if known: from term, so possibly negative, or from birth."""
        age = self.scan.table_metadata.age
        return age.months if age else None


@dataclass
class Plan:
    """The scans of one subject, or of many."""

    inputs: list[ScanInputs] = field(default_factory=list)
    excluded: list[Scan] = field(default_factory=list)  # each is `skip_reason` or has an `error`
    high_field: list[Scan] = field(default_factory=list)  # T2w only, so each can be a target
    scans: list[Scan] = field(default_factory=list)  # every scan that was found, of any contrast
    options: SubjectOptions = field(default_factory=SubjectOptions)  # of a single subject

    def list_unconfirmed(self) -> dict[str, str]:
        """Return, by name, why each T2w that is only guessed to be high field is not used."""
        reason = GUESSED_HIGH_FIELD_MESSAGE
        return {scan.name: reason for scan in self.excluded if scan.skip_reason == reason}


class Planner:
    """Plans the subjects of `selection` one at a time. `all_planes` fuses each session's planes.

    An age whose unit is unknown raises `UsageError` or, with `defer_errors`, is its scan's error.
    """

    def __init__(
        self, selection: Selection, *, all_planes: bool = False, defer_errors: bool = False
    ) -> None:
        self.selection, self.all_planes = selection, all_planes
        self._scan_errors = (DataError, UsageError) if defer_errors else (DataError,)
        for root in filter(None, (selection.root, selection.high_field_root)):
            if not root.is_dir():
                raise InvalidStudyError(f"{root}: is not a directory. Give a BIDS dataset's root.")
        self.subjects = _select_subjects(selection)
        if selection.high_field_root:
            _check_has_subjects(selection.high_field_root)
        self._filters = Filters.from_file(selection.filter_file)
        self._pairs = PairsTable(selection.pairs_file, selection.root)
        self._tables: dict[tuple[Path, str | None], StudyTables] = {}

    def plan_subject(
        self,
        subject: str,
        recorded: SubjectOptions | None = None,
        *,
        filtered: Collection[str] | None = None,
        pairings: Mapping[str, Pairing] | None = None,
    ) -> Plan:
        """Plan every session of `subject`. An option that the selection omits follows `recorded`.

        `filtered` holds the URIs of scans to exclude, and replaces the filter file. `pairings`
        replaces the search for a reference, by scan name.
        """
        options = self._merge_options(recorded or SubjectOptions())
        roots = dict.fromkeys(filter(None, (self.selection.root, options.high_field_directory)))
        plan = Plan(scans=[scan for root in roots for scan in _find_subject_scans(root, subject)])
        options = self._classify_scans(plan.scans, options, filtered)
        self._resolve_field_guesses(plan.scans, options)
        self._read_tables(plan.scans, options.age_unit)
        candidates = [
            scan
            for scan in plan.scans
            if scan.field_class == "high"
            and scan.contrast != "FLAIR"
            and not (scan.skip_reason or scan.is_field_guessed)
        ]
        plan.high_field = [scan for scan in candidates if scan.contrast == "T2w"]
        own_scans = [scan for scan in plan.scans if scan.root == self.selection.root]
        t2w_scans = [scan for scan in own_scans if scan.contrast == "T2w"]
        self._pairs.validate_filenames(subject, [s for s in t2w_scans if s.field_class != "high"])

        low_field = [scan for scan in t2w_scans if scan not in candidates]
        unfiltered = [scan for scan in plan.scans if scan.skip_reason != FILTERED_MESSAGE]
        listed_pairs = dict(options.pairs)
        for session in sorted({scan.session for scan in low_field}, key=str):
            scans = [scan for scan in low_field if scan.session == session]
            for sources, flags in group_planes(scans, self.all_planes):
                scan = sources[0]
                try:
                    pairing = (pairings or {}).get(scan.name) or self._pair_scan(
                        scan, candidates, options
                    )
                except DataError as error:
                    scan.error = str(error)
                    continue
                if get_file_key(scan.path.name) in self._pairs.rows:
                    listed_pairs[scan.name] = pairing.reference.name if pairing.reference else None
                if pairing.flag_code and pairing.note:
                    flags[pairing.flag_code] = pairing.note
                flags |= check_age_metadata(scan.table_metadata)
                flags |= check_field_guesses(sources, [] if pairing.reference else unfiltered)
                plan.inputs.append(ScanInputs(sources, pairing, flags))
        plan.excluded = [scan for scan in low_field if scan.skip_reason or scan.error]
        plan.excluded += _skip_other_contrasts(own_scans, {scan.session for scan in low_field})
        plan.options = options.model_copy(update={"pairs": listed_pairs})
        return plan

    def merge_plans(self, plans: Collection[Plan]) -> Plan:
        """Return one plan with the selected sessions of the subjects' `plans`."""
        selection, merged = self.selection, Plan()
        for plan in plans:
            merged.inputs += [i for i in plan.inputs if selection.includes_session(i.scan.session)]
            merged.excluded += [s for s in plan.excluded if selection.includes_session(s.session)]
            merged.high_field += plan.high_field
            merged.scans += plan.scans
        self.check_session_labels({s.session for s in merged.scans if s.root == selection.root})
        return merged

    def check_session_labels(self, sessions: set[str | None]) -> None:
        """Raise `NothingToDoError` if the selection names a session that is not in `sessions`."""
        if unknown := sorted(self.selection.session_labels - sessions):
            raise NothingToDoError(
                f"{self.selection.root}: has no T2w scan in ses-{unknown[0]}. Check --session-label."
            )

    def get_uri(self, scan: Scan) -> str:
        """Return the BIDS URI of `scan`."""
        return get_scan_uri(scan, self.selection.root)

    def _merge_options(self, recorded: SubjectOptions) -> SubjectOptions:
        given: dict[str, object] = {
            "age_unit": self.selection.age_unit,
            "high_field_directory": self.selection.high_field_root,
            "max_gap_days": self.selection.max_gap_days,
            "pairs": {} if self.selection.pairs_file else None,
        }
        return recorded.model_copy(
            update={name: value for name, value in given.items() if value is not None}
        )

    def _classify_scans(
        self, scans: list[Scan], options: SubjectOptions, filtered: Collection[str] | None
    ) -> SubjectOptions:
        """Apply the filter file or its recorded effect, and return `options` with that effect."""
        field_classes, excluded = dict(options.field_classes), []
        for scan in scans:
            if scan.skip_reason:
                continue
            uri, detected, was_guessed = self.get_uri(scan), scan.field_class, scan.is_field_guessed
            if uri in field_classes:
                Filters({f"{field_classes[uri]}_field": {}}).classify_scan(scan)
            if filtered is None:
                self._filters.classify_scan(scan)
            if scan.skip_reason or uri in (filtered or ()):
                scan.skip_reason = FILTERED_MESSAGE
                excluded.append(uri)
            elif scan.field_class == "middle":
                scan.skip_reason = (
                    "Its field strength is neither ultra-low (to 0.3 T) nor high (from 1 T)."
                )
            elif (
                detected
                and scan.field_class
                and (scan.field_class, scan.is_field_guessed) != (detected, was_guessed)
            ):
                field_classes[uri] = scan.field_class
            elif detected:
                field_classes.pop(uri, None)
        return options.model_copy(
            update={"field_classes": field_classes, "filtered": tuple(excluded)}
        )

    def _resolve_field_guesses(self, scans: list[Scan], options: SubjectOptions) -> None:
        """Confirm a guess of high field by --high-field-dir or --pairs, or else skip that T2w."""
        guessed = [s for s in scans if s.is_field_guessed and s.field_class == "high"]
        names = [*self._pairs.list_references(), *options.pairs.values()] if guessed else []
        listed_keys = set(map(get_file_key, filter(None, names)))
        for scan in guessed:
            if scan.root != self.selection.root or get_file_key(scan.name) in listed_keys:
                scan.is_field_guessed = False
            elif scan.contrast == "T2w":
                scan.skip_reason = scan.skip_reason or GUESSED_HIGH_FIELD_MESSAGE

    def _read_tables(self, scans: list[Scan], age_unit: str | None) -> None:
        subject_tables: dict[Path, SubjectTables] = {}
        for scan in scans:
            if (scan.root, age_unit) not in self._tables:
                self._tables[scan.root, age_unit] = StudyTables(scan.root, age_unit)
            if scan.skip_reason or (scan.contrast != "T2w" and scan.field_class != "high"):
                continue
            try:
                if scan.root not in subject_tables:
                    study = self._tables[scan.root, age_unit]
                    subject_tables[scan.root] = SubjectTables(study, scan.subject)
                scan.table_metadata = subject_tables[scan.root].read_metadata(
                    scan.path, scan.session, scan.metadata
                )
            except self._scan_errors as error:
                scan.error = scan.error or str(error)

    def _pair_scan(self, scan: Scan, candidates: list[Scan], options: SubjectOptions) -> Pairing:
        if scan.name not in options.pairs:
            return find_reference(scan, candidates, self._pairs, options.max_gap_days)
        if (name := options.pairs[scan.name]) is None:
            return Pairing(note="Its high_field value in the --pairs table is n/a.")
        reference = next((each for each in candidates if each.name == name), None)
        if reference is None:
            raise DataError(
                f"{scan.path}: an earlier --pairs gave it the reference {name}, which is not a "
                "usable high-field scan now. Restore that file, or give --pairs again."
            )
        return Pairing(reference, compute_gap_days(scan, reference))


def make_plan(selection: Selection, *, all_planes: bool = False) -> Plan:
    """Plan the subjects and sessions of `selection`. `all_planes` fuses each session's planes."""
    planner = Planner(selection, all_planes=all_planes)
    return planner.merge_plans([planner.plan_subject(subject) for subject in planner.subjects])


def get_scan_uri(scan: Scan, bids_directory: Path) -> str:
    """Return the BIDS URI of `scan`, which is in `bids_directory` or in the high-field dataset."""
    return f"bids:{RAW if scan.root == bids_directory else HIGH_FIELD}:{scan.name}"


def find_handedness_conflict(scan: Scan) -> str | None:
    """Return a message if the header of `scan` leaves left and right in doubt.

    `participant` flags such a scan. In a template or a training pair, no one would see the flag.
    """
    if not has_handedness_conflict(open_image(scan.path)):
        return None
    return f"{scan.path}: its qform and sform disagree on left and right. Correct the header."


def _select_subjects(selection: Selection) -> list[str]:
    root = selection.root
    subjects = sorted({label.removeprefix("sub-") for label in selection.subjects})
    for subject in subjects:
        if "/" in subject or not (root / f"sub-{subject}").is_dir():
            raise NothingToDoError(
                f"{root}: has no directory sub-{subject}. Check --participant-label."
            )
    _check_has_subjects(root)
    return subjects or list_subjects(root)


def has_subjects(root: Path) -> bool:
    """Return whether `root` has a subject directory, which an unmounted dataset has not."""
    return any(path.is_dir() for path in root.glob("sub-*"))


def _check_has_subjects(root: Path) -> None:
    if not has_subjects(root):
        raise InvalidStudyError(
            f"{root}: has no sub-* directory. Give a BIDS dataset's root, and check that it is mounted."
        )


def _find_subject_scans(root: Path, subject: str) -> list[Scan]:
    return find_scans(root, subject) if (root / f"sub-{subject}").is_dir() else []


def _skip_other_contrasts(scans: list[Scan], t2w_sessions: set[str | None]) -> list[Scan]:
    """Return, as skipped, the T1w and FLAIR `scans` that may be low field outside `t2w_sessions`."""
    skipped = [
        scan
        for scan in scans
        if scan.contrast != "T2w"
        and scan.session not in t2w_sessions
        and not scan.skip_reason
        and (scan.field_class == "low" or scan.is_field_guessed)
    ]
    for scan in skipped:
        scan.skip_reason = (
            f"It is a {scan.contrast}, and only T2w scans are enhanced. "
            "Its session has no low-field T2w."
        )
    return skipped
