"""Divide subjects, never their scans, into training, validation and test splits."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from gambas_app.bids.tables import LabelIndex, read_table
from gambas_app.errors import DataError

SPLIT_FRACTIONS = {"train": 0.64, "validation": 0.16, "test": 0.20}
HELD_OUT_SPLITS = ("validation", "test")
_ALIASES = {"training": "train", "val": "validation", "valid": "validation", "testing": "test"}
_MULTISITE_CANDIDATE_COUNT = 500


class Strata(NamedTuple):
    """What the splits are balanced for."""

    age_months: float
    sex: str
    site: str = ""


def draw_split(
    subjects: Mapping[str, Strata], seed: int, seen: Collection[str] = ()
) -> dict[str, str]:
    """Assign each of `subjects` a split, evenly over site, sex and age, at random from `seed`.

    The subjects in `seen`, on which the initial model was trained, all go to training.
    """
    if len(subjects) < len(SPLIT_FRACTIONS):
        raise DataError(
            f"Only {len(subjects)} children have a usable pair, but training, validation and test "
            "need one each. Add children; `participant --dry-run` shows why scans are unpaired."
        )
    unseen = sorted(subjects.keys() - set(seen))
    if len(unseen) < len(HELD_OUT_SPLITS):
        raise DataError(
            f"The --init model was trained on all but {len(unseen)} of these {len(subjects)} children, "
            "but validation and test each need one that it has not seen. Add children, or omit --init."
        )
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(unseen).tolist()  # so that ties fall at random
    table = pd.DataFrame([subjects[label] for label in shuffled], index=shuffled)
    table = table.sort_values(["site", "sex", "age_months"])
    counts = {
        name: max(round(SPLIT_FRACTIONS[name] * len(subjects)), 1) for name in HELD_OUT_SPLITS
    }
    if sum(counts.values()) > len(unseen):
        counts = {"validation": len(unseen) // 2, "test": len(unseen) - len(unseen) // 2}
    counts["train"] = len(unseen) - sum(counts.values())
    # Sites divide the order into runs that are too short to balance sex and age in one draw.
    candidate_count = _MULTISITE_CANDIDATE_COUNT if table.site.nunique() > 1 else 1
    features = _encode_strata(table)
    names = min(
        (_interleave_splits(counts, rng) for _ in range(candidate_count)),
        key=lambda candidate: _compute_imbalance(features, candidate),
    )
    return dict.fromkeys(subjects, "train") | dict(zip(table.index, names.tolist(), strict=True))


def _interleave_splits(counts: Mapping[str, int], rng: np.random.Generator) -> np.ndarray:
    """Return each split's name `counts` times, at even intervals with jitter from `rng`."""
    positions = sorted(
        ((index + rng.random()) / count, name)
        for name, count in counts.items()
        for index in range(count)
    )
    return np.array([name for _, name in positions])


def _encode_strata(table: pd.DataFrame) -> np.ndarray:
    """Return centred indicators (subject, feature) of site, sex and being under each age quartile."""
    age_ranks = table.age_months.rank(pct=True).to_numpy()
    features = np.column_stack(
        [pd.get_dummies(table[["site", "sex"]]), age_ranks[:, None] <= [0.25, 0.5, 0.75]]
    )
    return features - features.mean(0)


def _compute_imbalance(features: np.ndarray, names: np.ndarray) -> float:
    """Return the sum of the squared means of `features` in each held-out split of `names`."""
    return sum(np.square(features[names == name].mean(0)).sum() for name in HELD_OUT_SPLITS)


def read_split(
    path: Path, subjects: list[str], root: Path, seen: Collection[str] = ()
) -> dict[str, str]:
    """Return the split that the table at `path` gives each of `subjects` of the dataset at `root`.

    A subject that it does not list is excluded. One in `seen` may be in training only.
    """
    if not path.exists():
        raise DataError(f"{path}: does not exist. Check the path given to --split.")
    index = LabelIndex(read_table(path, "participant_id"), "participant_id", "sub")
    split: dict[str, str] = {}
    for subject in subjects:
        for row in index.find_rows(subject, root):
            cell = row.cells.get("split", "").lower()
            name = _ALIASES.get(cell, cell)
            if name not in SPLIT_FRACTIONS:
                raise row.make_error("split", f"must be one of {', '.join(SPLIT_FRACTIONS)}.")
            if split.setdefault(subject, name) != name:
                raise row.make_error(
                    "split", f"puts sub-{subject} in a second split. Keep one row."
                )
            if subject in seen and name in HELD_OUT_SPLITS:
                raise row.make_error(
                    "split",
                    f"holds out sub-{subject}, on which the --init model was trained. Write train.",
                )
    if empty := [name for name in SPLIT_FRACTIONS if name not in split.values()]:
        raise DataError(f"{path}: puts no child with a usable pair in {empty[0]}. Add one.")
    return split
