"""The template level: one template for each age bin."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from gambas_app.anatomy.templates import INDEX_FILENAME, Template, write_template_index
from gambas_app.bids.derivatives import describe_dataset
from gambas_app.bids.index import Scan
from gambas_app.bids.plan import find_handedness_conflict, make_plan
from gambas_app.config import RunConfig, Selection
from gambas_app.derivatives.migration import adopt_template
from gambas_app.derivatives.store import DerivativeStore, Step
from gambas_app.errors import DataError, NothingToDoError, UsageError
from gambas_app.files import hash_file, hash_values, read_json
from gambas_app.versions import StepKind, get_step_version
from gambas_app.workflows.batch import BatchItem, run_pending_items
from gambas_app.workflows.steps import init_template_wf

DEFAULT_AGE_BINS = (2, 5, 9, 15, 21, 30, 48, 84, 144, 216)


@dataclass(frozen=True)
class AgeBin:
    """The high-field `scans` of one template, with their ages in months."""

    scans: list[Scan]
    ages: list[float]

    @property
    def title(self) -> str:
        """The range of `ages`, in words."""
        return f"{min(self.ages):.3g} to {max(self.ages):.3g} months"


def plan_age_bins(
    selection: Selection, edges: Sequence[float]
) -> tuple[list[AgeBin], dict[str, str]]:
    """Return the non-empty bins between `edges`, and why each other high-field scan is excluded."""
    bins: dict[int, AgeBin] = {}
    plan = make_plan(selection)
    excluded = plan.list_unconfirmed()
    for scan in plan.high_field:
        if not selection.includes_session(scan.session):
            continue
        age = scan.table_metadata.age
        if (reason := scan.error or find_handedness_conflict(scan)) or not age:
            excluded[scan.name] = reason or " ".join(
                ("Its age is unknown.", *scan.table_metadata.age_errors)
            )
            continue
        age_bin = bins.setdefault(bisect_right(sorted(edges), age.months), AgeBin([], []))
        if any(other.subject == scan.subject for other in age_bin.scans):
            excluded[scan.name] = "Another scan of this subject is in the same age bin."
        else:
            age_bin.scans.append(scan)
            age_bin.ages.append(age.months)
    if not bins:
        raise NothingToDoError(
            f"{selection.root}: has no high-field T2w scan with an age. Add ages, or check the filters."
            + next((f" {name}: {reason}" for name, reason in excluded.items()), "")
        )
    return [bins[index] for index in sorted(bins)], excluded


def build_templates(
    bins: list[AgeBin], config: RunConfig, progress: Callable[[int, int], None]
) -> tuple[Path, dict[str, str]]:
    """Build the templates of `bins`. Return their directory, and why each unused scan is excluded.

    `progress` receives the number of finished templates and the total.
    """
    directory = config.output_directory / "templates"
    store = DerivativeStore(config.output_directory, directory / "records")
    items = [_make_item(age_bin, store, directory) for age_bin in bins]
    _check_same_set(directory, items)
    describe_dataset(config.output_directory, config.selection.root, {})
    for item in items:
        adopt_template(store, item.step, item.destinations)
    errors = run_pending_items(items, config.resources, progress)

    templates, excluded = [], dict[str, str]()
    for age_bin, item in zip(bins, items, strict=True):
        if item.step.name in errors:
            raise DataError(f"The template for {age_bin.title} failed. {errors[item.step.name]}")
        sidecar = read_json(item.destinations["sidecar_file"])
        excluded |= sidecar["LeftOut"]
        if sidecar["Sources"]:
            template = Template(
                name=f"study, {age_bin.title}, n = {len(sidecar['Sources'])}",
                youngest_months=min(age_bin.ages),
                oldest_months=max(age_bin.ages),
                path=item.destinations["out_file"].relative_to(directory),
            )
            templates.append(template)
    if not templates:
        raise NothingToDoError(
            f"{config.selection.root}: none of its high-field scans could be used. "
            f"{next(iter(excluded.values()))}"
        )
    with store.lock_directory():
        if (index := _read_index(directory)) is None:
            write_template_index(directory, templates)
        elif index != [template.model_dump(mode="json") for template in templates]:
            raise _make_replacement_error(directory)
    return directory, excluded


def _make_item(age_bin: AgeBin, store: DerivativeStore, directory: Path) -> BatchItem:
    hashes, age = {scan.path: hash_file(scan.path) for scan in age_bin.scans}, median(age_bin.ages)
    key = hash_values(get_step_version(StepKind.TEMPLATE), list(hashes.values()), age)
    # Named by content, so that no other template overwrites it. A label cannot hold a minus sign.
    label = f"{max(age, 0):.0f}mo{key[:8]}"
    return BatchItem(
        store,
        Step(StepKind.TEMPLATE, label, key, input_hashes=hashes),
        init_template_wf,
        {"in_files": list(map(str, hashes)), "age_months": float(age)},
        {
            "out_file": directory / f"tpl-{label}_T2w.nii.gz",
            "sidecar_file": directory / f"tpl-{label}_T2w.json",
        },
    )


def _check_same_set(directory: Path, items: list[BatchItem]) -> None:
    """Refuse before any work if `items` are not the templates that `directory` lists."""
    if (index := _read_index(directory)) is None:
        return
    listed = {entry["path"] for entry in index}
    # A bin with no usable scan has a sidecar, but is not in the index.
    planned = {
        item.destinations["out_file"].name
        for item in items
        if item.destinations["out_file"].name in listed
        or not item.destinations["sidecar_file"].exists()
    }
    if planned != listed:
        raise _make_replacement_error(directory)


def _read_index(directory: Path) -> list[dict] | None:
    path = directory / INDEX_FILENAME
    return read_json(path).get("templates", []) if path.exists() else None


def _make_replacement_error(directory: Path) -> UsageError:
    return UsageError(
        f"{directory}: holds a template set made from other scans, ages or --age-bins, which a study "
        f"may be using. Give a new output directory or, to replace the set, delete {directory / INDEX_FILENAME}."
    )
