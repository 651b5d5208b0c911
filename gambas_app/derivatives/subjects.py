"""Plan a subject with what the output directory has recorded, and compare the two."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from gambas_app.bids.derivatives import get_sidecar_path
from gambas_app.bids.index import Scan
from gambas_app.bids.pairing import Pairing
from gambas_app.bids.plan import (
    FILTERED_MESSAGE,
    GUESSED_HIGH_FIELD_MESSAGE,
    Plan,
    Planner,
    ScanInputs,
    SubjectOptions,
    has_subjects,
)
from gambas_app.bids.results import HIGH_FIELD, ScanResult, Status, find_result, list_result_files
from gambas_app.derivatives.migration import infer_subject_options
from gambas_app.derivatives.scan_records import get_image_step_name, open_scan_store
from gambas_app.errors import DataError
from gambas_app.files import lock_file, read_json, update_text

REMOVED_MESSAGE = "It is no longer in the dataset."


@dataclass(frozen=True)
class SubjectState:
    """One subject's `plan` for the dataset as it is now, beside its stored `results` by source."""

    subject: str
    plan: Plan
    results: dict[str, ScanResult]
    recorded_options: SubjectOptions  # before this run changed any
    offline_pairings: dict[str, Pairing]  # with references in a dataset that is not mounted

    def find_inputs(self, source: str) -> ScanInputs | None:
        """Return the planned inputs of the scan named `source`."""
        return next((each for each in self.plan.inputs if each.scan.name == source), None)

    def is_filtered(self, source: str) -> bool:
        """Return whether a filter file excludes the scan named `source`."""
        return any(
            s.name == source and s.skip_reason == FILTERED_MESSAGE for s in self.plan.excluded
        )

    def find_conflict(self, result: ScanResult) -> tuple[Status, str] | None:
        """Return the status and reason if `result`, which has images, must not count or be redone."""
        used = {result.source, *result.fused_with, result.partner}
        for scan in self.plan.scans:
            if scan.error and not scan.skip_reason and scan.name in used:
                return "stale", scan.error
        inputs = self.find_inputs(result.source)
        if inputs is None:
            return self._explain_unplanned(result.source)
        if error := self._find_unreadable_cell(result, inputs):
            return "stale", error
        if result.age and inputs.age_months is None:
            return "stale", (
                f"{inputs.scan.path}: its age ({result.age.value} {result.age.unit} in "
                f"{result.age.source}) is no longer there. Restore it or, to process the scan without "
                f"an age, delete sub-{self.subject} from the output directory."
            )
        recorded_months = result.age.months if result.age else None
        if result.source in self.offline_pairings and inputs.age_months != recorded_months:
            return "stale", (
                f"{inputs.scan.path}: its age has changed, so its reference must be chosen again, but "
                f"{self.plan.options.high_field_directory} is not there. Give --high-field-dir."
            )
        return None

    def select_processable(self) -> list[ScanInputs]:
        """Return the planned inputs that no conflict holds back."""
        blocked = self.list_blocked_sources()
        return [inputs for inputs in self.plan.inputs if inputs.scan.name not in blocked]

    def select_excluded(self) -> list[Scan]:
        """Return the excluded scans, without the sources of stale results, which speak for them."""
        blocked = self.list_blocked_sources()
        return [scan for scan in self.plan.excluded if scan.name not in blocked]

    def list_obsolete_placeholders(self) -> set[str]:
        """Return the sources with a stored status that are now a reference, or no longer listed."""
        listed = {*self.plan.excluded, *(s for each in self.plan.inputs for s in each.sources)}
        unlisted_names = {scan.name for scan in self.plan.scans} - {scan.name for scan in listed}
        return unlisted_names & self.results.keys()

    def list_blocked_sources(self) -> set[str]:
        """Return the sources of results that a conflict makes stale.

        They include fused planes, which an unreadable axial scan would otherwise promote.
        """
        blocked = set()
        for result in self.results.values():
            conflict = self.find_conflict(result) if result.has_images else None
            if conflict and conflict[0] == "stale":
                blocked |= {result.source, *result.fused_with}
        return blocked

    def _find_unreadable_cell(self, result: ScanResult, inputs: ScanInputs) -> str | None:
        """Return the message of an unreadable cell that changes the age or pairing of `result`."""
        errors: list[str | None] = []
        was_readable = result.age and "age-unreadable" not in result.flags
        if was_readable and result.age != inputs.scan.table_metadata.age:
            errors += inputs.scan.table_metadata.age_errors
        is_listed = result.source in self.plan.options.pairs
        if not is_listed and result.gap_days not in (None, inputs.pairing.gap_days):
            for scan in self.plan.scans:
                if scan.name in (result.source, result.partner):
                    metadata = scan.table_metadata
                    errors += [metadata.time_error, *(() if metadata.age else metadata.age_errors)]
        return next(filter(None, errors), None)

    def _explain_unplanned(self, source: str) -> tuple[Status, str]:
        for inputs in self.plan.inputs:
            if source in (scan.name for scan in inputs.sources):
                return "skipped", f"It is now fused into the result of {inputs.scan.name}."
        for scan in self.plan.excluded:
            if scan.name == source and scan.skip_reason:
                has_lost_field = scan.skip_reason == GUESSED_HIGH_FIELD_MESSAGE
                return "stale" if has_lost_field else "skipped", scan.skip_reason
        if any(scan.name == source for scan in self.plan.high_field):
            return "stale", f"{source}: is now recognised as a high-field scan. Check its sidecar."
        return "skipped", REMOVED_MESSAGE


def read_subject_state(
    planner: Planner, subject: str, output_directory: Path, filtered: tuple[str, ...] | None = None
) -> SubjectState:
    """Plan `subject` with `planner`, taking omitted options from `output_directory`.

    `filtered` holds the URIs of scans to exclude, and replaces the filter file.
    """
    stored = filter(None, map(find_result, list_result_files(output_directory, subject)))
    results = {result.source: result for result in stored}
    recorded = read_subject_options(output_directory, subject)
    options = recorded or infer_subject_options(planner, subject, results, output_directory)
    pairings = {}
    directory = options.high_field_directory
    if directory and not planner.selection.high_field_root and not has_subjects(directory):
        pairings = {
            source: Pairing(Scan(directory, directory / name, subject, None), result.gap_days)
            for source, result in results.items()
            if (name := result.partner) and _has_external_reference(output_directory, source)
        }
    plan = planner.plan_subject(subject, options, filtered=filtered, pairings=pairings)
    return SubjectState(subject, plan, results, options, pairings)


def read_subject_options(output_directory: Path, subject: str) -> SubjectOptions | None:
    """Return the options that `participant` recorded for `subject` in `output_directory`."""
    path = _get_options_path(output_directory, subject)
    try:
        return SubjectOptions.model_validate(read_json(path)) if path.exists() else None
    except ValidationError as error:
        raise DataError(f"{path}: is damaged. Delete it, and repeat the run's options.") from error


def record_subject_options(state: SubjectState, output_directory: Path) -> None:
    """Store the options of `state.plan`, keeping any that another job has recorded meanwhile."""
    path, planned = _get_options_path(output_directory, state.subject), state.plan.options
    changes = {
        name: value for name, value in planned if value != getattr(state.recorded_options, name)
    }
    with lock_file(path):
        current = read_subject_options(output_directory, state.subject)
        # Options that were inferred from unreadable inputs must be inferred again.
        if current or not state.list_blocked_sources():
            options = (current or planned).model_copy(update=changes)
            update_text(path, options.model_dump_json(indent=1))


def _get_options_path(output_directory: Path, subject: str) -> Path:
    return output_directory / f"sub-{subject}" / "records" / "options.json"


def _has_external_reference(output_directory: Path, source: str) -> bool:
    record = open_scan_store(output_directory, source).read_record(get_image_step_name(HIGH_FIELD))
    try:
        sidecar = record and read_json(get_sidecar_path(output_directory / record.values["image"]))
    except DataError:
        return True
    return bool(sidecar and sidecar["Sources"][0].startswith(f"bids:{HIGH_FIELD}:"))
