"""Read what release 0.1.0 stored. It recorded neither a run's options nor its inputs' hashes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gambas_app.bids.derivatives import read_dataset_links
from gambas_app.bids.pairing import compute_gap_days
from gambas_app.bids.plan import RAW, Plan, Planner, SubjectOptions, has_subjects
from gambas_app.bids.results import HIGH_FIELD, ScanResult
from gambas_app.derivatives.integrity import is_complete_file
from gambas_app.derivatives.settings import StudySettings
from gambas_app.derivatives.store import (
    DerivativeStore,
    Step,
    StepMetadata,
    StepOutput,
    StepRecord,
    compute_cache_key,
)
from gambas_app.errors import UsageError
from gambas_app.files import hash_values

# Messages in the results of 0.1.0, which are the only trace of some options.
_FILTERED = "The filter file leaves it out."
_LISTED_WITHOUT_REFERENCE = "The pairs table gives it no partner."
_GAP_LIMIT = re.compile(r"over the limit of (\S+) \(--max-pair-gap\)")
_DEFAULT_GAP_LIMITS = ("14", "30", "90")


def infer_subject_options(
    planner: Planner, subject: str, results: Mapping[str, ScanResult], output_directory: Path
) -> SubjectOptions:
    """Return the fewest options under which `planner` gives `subject` the inputs of `results`."""
    filtered = tuple(
        f"bids:{RAW}:{source}"
        for source, result in results.items()
        if result.problems == [_FILTERED]
    )
    if not results:
        return SubjectOptions()
    finished = [result for result in results.values() if result.has_images]
    limits = [match[1] for r in finished for note in r.notes if (match := _GAP_LIMIT.search(note))]
    options = SubjectOptions(
        high_field_directory=read_dataset_links(output_directory).get(HIGH_FIELD),
        max_gap_days=next((float(n) for n in limits if n not in _DEFAULT_GAP_LIMITS), None),
        filtered=filtered,
    )

    def replan(**changes: Any) -> Plan:
        nonlocal options
        options = options.model_copy(update=changes)
        return planner.plan_subject(subject, options, filtered=filtered)

    units = {name: r.age.unit for name, r in results.items() if r.age and not r.age.unit_assumed}
    try:
        plan = replan()
    except UsageError:  # an age with no unit
        plan = replan(age_unit=next(iter(units.values()), None))
    for scan in plan.scans:
        age = scan.table_metadata.age
        if scan.name in units and (age.unit_assumed if age else scan.error):
            plan = replan(age_unit=units[scan.name])
            break
    if field_classes := _infer_field_classes(planner, plan, finished):
        plan = replan(field_classes=field_classes)
    return options.model_copy(update={"pairs": _infer_pairs(plan, finished)})


def _infer_field_classes(planner: Planner, plan: Plan, results: list[ScanResult]) -> dict[str, str]:
    sources = {f"bids:{RAW}:{name}" for r in results for name in (r.source, *r.fused_with)}
    references = {result.partner for result in results}
    field_classes = {}
    for scan in plan.scans:
        uri = planner.get_uri(scan)
        used_as = "low" if uri in sources else "high" if scan.name in references else None
        if used_as and scan.field_class not in (None, used_as):
            field_classes[uri] = used_as
    return field_classes


def _infer_pairs(plan: Plan, results: list[ScanResult]) -> dict[str, str | None]:
    """A reference other than the default was chosen by the user, unless the gap has changed."""
    pairs: dict[str, str | None] = {}
    directory = plan.options.high_field_directory
    is_offline = directory is not None and not has_subjects(directory)
    for result in results:
        inputs = next((each for each in plan.inputs if each.scan.name == result.source), None)
        used = next((scan for scan in plan.high_field if scan.name == result.partner), None)
        if _LISTED_WITHOUT_REFERENCE in result.notes:
            pairs[result.source] = None
        elif result.partner and is_offline:  # so the default is unknown
            pairs[result.source] = result.partner
        elif (
            inputs
            and used
            and used is not inputs.pairing.reference
            and compute_gap_days(inputs.scan, used) == result.gap_days
        ):
            pairs[result.source] = used.name
    return pairs


def matches_preprocess_key(record: StepRecord, hashes: list[str], settings: StudySettings) -> bool:
    """Return whether 0.1.0 made the preprocessing `record` from sources with these `hashes`."""
    age = record.values["head"]["age_months"]
    atlas_template = "starter, adult" if age == 216 else f"starter, {age:g} months"
    return any(
        record.fingerprint
        == compute_cache_key(hash_values(hashes, names, settings.get_identity()), {})
        for names in ([atlas_template, record.values["template"]], None)
    )


def adopt_template(store: DerivativeStore, step: Step, destinations: Mapping[str, Path]) -> None:
    """Record the intact files of `step` that 0.1.0 wrote to `destinations`, which hold its key.

    Building them again could change their bytes, and so their hash in a study's settings.
    """
    with store.lock_directory():
        if not store.read_record(step.name) and all(map(is_complete_file, destinations.values())):
            contents = {path: path.read_bytes() for path in destinations.values()}
            store.commit_outputs([StepOutput(step, StepMetadata(), contents)])
