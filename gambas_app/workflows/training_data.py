"""Choose a study's training pairs, prepare them, and divide them into splits."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from gambas_app.anatomy.templates import TemplateSet
from gambas_app.bids.index import Scan
from gambas_app.bids.plan import find_handedness_conflict, make_plan
from gambas_app.config import RunConfig
from gambas_app.derivatives.store import DerivativeStore, Step
from gambas_app.enhancement.models import Model
from gambas_app.errors import DataError, NothingToDoError
from gambas_app.files import hash_file, hash_values
from gambas_app.resources import Resources
from gambas_app.training.pairs import TrainingPair
from gambas_app.training.recipe import Recipe
from gambas_app.training.split import (
    HELD_OUT_SPLITS,
    SPLIT_FRACTIONS,
    Strata,
    draw_split,
    read_split,
)
from gambas_app.versions import StepKind, get_step_version
from gambas_app.workflows.batch import BatchItem, run_pending_items
from gambas_app.workflows.steps import init_training_data_wf

Splits = dict[str, list[TrainingPair]]


class TrainingData:
    """The pairs of the dataset in `config`, for `recipe`. Creating it writes nothing.

    `split_file` replaces the random split. Subjects that `initial_model` was trained on are never
    held out. `resumed_splits`, the cache names in a checkpoint, keep a run's splits as they were.
    """

    def __init__(
        self,
        config: RunConfig,
        recipe: Recipe,
        templates: TemplateSet,
        initial_model: Model | None = None,
        split_file: Path | None = None,
        resumed_splits: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.config, self.recipe, self.templates = config, recipe, templates
        self.split_file, self.resumed_splits = split_file, resumed_splits or {}
        self.plan = make_plan(config.selection, all_planes=config.planes == "all")
        scans = (*self.plan.excluded, *self.plan.high_field)
        self.excluded = {scan.name: scan.error for scan in scans if scan.error}  # reasons, by scan
        self.excluded |= self.plan.list_unconfirmed()
        self.pairs = self._find_pairs()
        seen_hashes = set(initial_model.info.seen_scans if initial_model else ())
        self.seen_subjects = {
            scan.subject
            for scan in self.plan.scans
            if seen_hashes and scan.hash_voxels() in seen_hashes
        }
        self._assign_subjects(
            self.pairs
        )  # refuses a bad table, or too few subjects, before any work

    def prepare_pairs(
        self,
        pairs: Sequence[TrainingPair],
        resources: Resources,
        progress: Callable[[int, int], None],
    ) -> dict[str, str]:
        """Prepare those of `pairs` that are not cached, within `resources`; return errors by scan."""
        items = {pair.scan.name: self._make_item(pair) for pair in pairs}
        errors = run_pending_items(list(items.values()), resources, progress)
        return {
            name: errors[item.step.name] for name, item in items.items() if item.step.name in errors
        }

    def split_pairs(self, errors: Mapping[str, str]) -> Splits:
        """Return the pairs of each split, without the scans named in `errors`."""
        self.excluded |= errors
        prepared = [pair for pair in self.pairs if pair.scan.name not in errors]
        if errors and len({pair.scan.subject for pair in prepared}) < len(SPLIT_FRACTIONS):
            name, error = next(iter(errors.items()))
            raise DataError(
                f"{len(errors)} of {len(self.pairs)} pairs could not be prepared, which leaves too few "
                f"children to train on. The first is {name}: {error}"
            )
        by_name = {pair.cache_name: pair for pair in prepared}
        resumed = {name for names in self.resumed_splits.values() for name in names}
        if resumed and not self.split_file and resumed <= by_name.keys():
            for name in by_name.keys() - resumed:
                self.excluded[by_name[name].scan.name] = (
                    "The run that is being resumed did not have it. Give another --name to include it."
                )
            splits = {
                split: [by_name[name] for name in names]
                for split, names in self.resumed_splits.items()
            }
            self._check_unseen(splits)
            return splits
        assigned = self._assign_subjects(prepared)
        return {
            split: [pair for pair in prepared if assigned.get(pair.scan.subject) == split]
            for split in SPLIT_FRACTIONS
        }

    def _find_pairs(self) -> list[TrainingPair]:
        root, candidates = self.config.selection.root, []
        for inputs in self.plan.inputs:
            if reference := inputs.pairing.reference:
                candidates.append((inputs.sources, reference))
            else:
                self.excluded[inputs.scan.name] = inputs.pairing.note or "It has no reference scan."
        if not self.plan.inputs:
            if errors := [
                scan.error for scan in self.plan.excluded if scan.error and not scan.skip_reason
            ]:
                raise DataError(
                    f"{root}: none of its {len(errors)} low-field scans can be used. {errors[0]}"
                )
            candidates = [
                ([], scan) for scan in self.plan.high_field
            ]  # a study of high-field scans alone
        templates_digest, pairs = self.templates.compute_digest(), []
        for low_field, high_field in candidates:
            try:
                pairs.append(self._make_pair(low_field, high_field, templates_digest))
            except DataError as error:
                self.excluded[(low_field or [high_field])[0].name] = str(error)
        if not pairs:
            raise NothingToDoError(
                f"{root}: has no usable low-field scan with a reference scan. "
                + next((f"{name}: {reason}" for name, reason in self.excluded.items()), "")
            )
        return pairs

    def _make_pair(
        self, low_field: list[Scan], high_field: Scan, templates_digest: str
    ) -> TrainingPair:
        if high_field.error:
            raise DataError(high_field.error)
        if high_field.contrast != "T2w":
            raise DataError(
                f"Its reference {high_field.name} is a {high_field.contrast}, but training needs a T2w."
            )
        scans = (*low_field, high_field)
        hashes, age = (
            {scan.path: hash_file(scan.path) for scan in scans},
            scans[0].table_metadata.age,
        )
        key = hash_values(
            get_step_version(StepKind.TRAINING_PAIR),
            list(hashes.values()),
            age and age.months,
            templates_digest,
            self.recipe.input.model_dump(),
        )
        directory = self.config.output_directory / "training" / "prepared_pairs"
        pair = TrainingPair(low_field, high_field, hashes, key, directory)
        is_resumed = any(pair.cache_name in names for names in self.resumed_splits.values())
        if not is_resumed and (
            conflict := next(filter(None, map(find_handedness_conflict, scans)), None)
        ):
            raise DataError(conflict)
        return pair

    def _make_item(self, pair: TrainingPair) -> BatchItem:
        age = pair.scan.table_metadata.age
        return BatchItem(
            DerivativeStore(self.config.output_directory, pair.cache_directory),
            Step(StepKind.TRAINING_PAIR, pair.cache_name, pair.key, input_hashes=pair.input_hashes),
            partial(
                init_training_data_wf,
                template=self.templates.name,
                **self.recipe.input.model_dump(),
            ),
            {
                "low_field_files": [str(scan.path) for scan in pair.low_field],
                "high_field_file": pair.high_field.path,
                "age_months": age and age.months,
                "seed": int(pair.key[:8], 16),
            },
            {"images_file": pair.images_path, "regions_file": pair.regions_path},
        )

    def _assign_subjects(self, pairs: Sequence[TrainingPair]) -> dict[str, str]:
        subjects = {}
        for pair in reversed(pairs):  # so that a subject's first scan gives its age and site
            metadata = pair.scan.table_metadata
            age = metadata.age.months if metadata.age else math.inf
            sex, site = metadata.columns.get("sex", "")[:1].upper(), pair.scan.site or ""
            subjects[pair.scan.subject] = Strata(age, sex, site.casefold())
        if self.split_file:
            return read_split(
                self.split_file, sorted(subjects), self.config.selection.root, self.seen_subjects
            )
        return draw_split(subjects, self.recipe.schedule.seed, self.seen_subjects)

    def _check_unseen(self, splits: Splits) -> None:
        held_out = {pair.scan.subject for name in HELD_OUT_SPLITS for pair in splits[name]}
        if seen := sorted(held_out & self.seen_subjects):
            raise DataError(
                f"The checkpoint of {self.recipe.name} holds out sub-{seen[0]}, on which the --init model "
                "was trained, so its scores would be too high. Give another --name."
            )
