"""Growth curves and group comparisons, from mixed models of the logarithm of each volume."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats
from scipy.interpolate import CubicSpline
from statsmodels.stats.multitest import multipletests

from gambas_app.evaluation.mixed_model import fit_mixed_model
from gambas_app.evaluation.sessions import HEADLINE_REGIONS, SESSION_REGIONS, get_volume_column
from gambas_app.evaluation.statistics import AGE_OFFSET_MONTHS, transform_ages

MIN_SUBJECT_COUNT = 10  # for a curve or a comparison, and for each further knot of the spline
MIN_GROUP_SUBJECT_COUNT = 3
CENTILES = (5, 25, 50, 75, 95)
CENTILE_COLUMNS = [f"centile_{centile}_ml" for centile in CENTILES]
_MIN_DEGREES_OF_FREEDOM = 5
_MAX_KNOT_COUNT = 6
_MAX_LEVERAGE = 0.5  # of a prediction at any age in the study's range
_MAX_SAME_AGE_RATIO = 1.1  # of ages plus `AGE_OFFSET_MONTHS`; closer ones count as one
_CURVE_AGES = np.r_[-3:6:0.25, 6:12:0.5, 12:36, 36:72:3, 72:1440:12]
_CURVE_COLUMNS = [
    *("region", "age_months", "children", *CENTILE_COLUMNS),
    *("median_low_ml", "median_high_ml", "ml_per_month"),
]
_TEST_COLUMNS = [
    *("region", "first", "second", "children"),
    *("difference_percent", "low_percent", "high_percent", "p", "p_holm", "note"),
]


@dataclass(frozen=True)
class AgeSpline:
    """A basis of natural cubic splines of transformed age, which includes the constant."""

    spline: CubicSpline | None  # None if the ages are all alike

    @classmethod
    def from_sample(cls, ages_months: np.ndarray, subject_count: int) -> Self:
        """Return the most flexible basis that `ages_months` determine over their whole range.

        The volumes play no part in the choice, so tests on them keep their level.
        """
        if _are_ages_alike(ages_months.min(), ages_months.max()):
            return cls(None)
        positions = transform_ages(ages_months)
        grid = np.linspace(positions.min(), positions.max(), 50)
        max_count = min(1 + max(subject_count // MIN_SUBJECT_COUNT, 1), _MAX_KNOT_COUNT)
        for knot_count in range(max_count, 1, -1):
            knots = np.unique(np.quantile(positions, np.linspace(0, 1, knot_count)))
            spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
            design = spline(positions)
            leverages = np.square(spline(grid) @ np.linalg.pinv(design)).sum(1)
            if leverages.max() <= _MAX_LEVERAGE and np.linalg.matrix_rank(design) == len(knots):
                break
        return cls(spline)

    def compute_design(self, ages_months: np.ndarray) -> np.ndarray:
        """Return the basis at `ages_months`, (age, coefficient)."""
        if self.spline is None:
            return np.ones((len(ages_months), 1))
        return self.spline(transform_ages(ages_months))

    def compute_slopes(self, ages_months: np.ndarray) -> np.ndarray:
        """Return the derivative of `compute_design` for each month of age."""
        assert self.spline is not None
        positions = transform_ages(ages_months)
        return self.spline(positions, 1) * np.square(positions)[:, None]


@dataclass(frozen=True)
class StudyGrowth:
    """The rows of group_growth.tsv, each session's z-scores, and why a region has no curve."""

    curves: pd.DataFrame
    z_scores: pd.DataFrame  # a column for each region, with the index of the sessions table
    notes: dict[str, str]


def fit_growth(sessions: pd.DataFrame) -> StudyGrowth:
    """Fit a curve with centiles to each volume of `sessions`, the table of that name."""
    curves, notes = [], {}
    z_scores = pd.DataFrame(np.nan, sessions.index, list(SESSION_REGIONS))
    for region in SESSION_REGIONS:
        rows = _select_observations(sessions, region)
        if note := _explain_small_sample(rows):
            notes[region] = note
            continue
        ages, subject_count = rows.age_months.to_numpy(), rows.participant_id.nunique()
        basis = AgeSpline.from_sample(ages, subject_count)
        design = basis.compute_design(ages)
        fit = fit_mixed_model(rows.log_volume.to_numpy(), design, rows.subject_index.to_numpy())
        z_scores[region] = (rows.log_volume - design @ fit.coefficients) / fit.total_sd
        if basis.spline is None:
            notes[region] = "The children are all about the same age."
            continue
        ages = np.unique(_CURVE_AGES.clip(ages.min(), ages.max()))
        median, lower, upper, _ = fit.estimate_contrasts(basis.compute_design(ages))
        centiles = median + fit.total_sd * stats.norm.ppf(np.array(CENTILES) / 100)[:, None]
        velocities = np.exp(median) * (basis.compute_slopes(ages) @ fit.coefficients)
        columns = (ages, *np.exp([*centiles, lower, upper]), velocities)
        curves += [(region, age, subject_count, *row) for age, *row in zip(*columns, strict=True)]
    return StudyGrowth(pd.DataFrame(curves, columns=_CURVE_COLUMNS), z_scores, notes)


def compare_volumes(sessions: pd.DataFrame) -> pd.DataFrame:
    """Compare the headline volumes of `sessions` between its groups, adjusted for age and sex.

    A row without `first` tests all groups at once. Holm's correction treats those rows as one
    family, and the pairs of groups as another.
    """
    grouped = sessions[sessions.group.notna()]
    regions = HEADLINE_REGIONS if grouped.group.nunique() > 1 else ()
    table = pd.DataFrame(
        [
            {"region": region} | row
            for region in regions
            for row in _compare_groups(_select_observations(grouped, region))
        ],
        columns=_TEST_COLUMNS,
    ).astype({"p": float, "p_holm": float})
    tested = table[table.p.notna()]
    for _, family in tested.groupby(tested["first"].isna()):
        table.loc[family.index, "p_holm"] = multipletests(family.p, method="holm")[1]
    return table


def _compare_groups(rows: pd.DataFrame) -> list[dict[str, Any]]:
    counts = rows.groupby("group").participant_id.nunique()
    levels = list(counts.index[counts >= MIN_GROUP_SUBJECT_COUNT])
    rule = f"{MIN_GROUP_SUBJECT_COUNT} children with this volume"
    if len(levels) < 2:
        return [{"note": f"Fewer than two groups have {rule}."}]
    small_levels = ", ".join(counts.index.difference(levels))
    rows = rows[rows.group.isin(levels)]
    if note := _explain_small_sample(rows):
        return [{"note": note}]
    subject_count = rows.participant_id.nunique()
    design = _build_group_design(rows, levels)
    if np.linalg.matrix_rank(design) < design.shape[1]:
        return [{"note": "The groups cannot be told apart from age."}]
    if subject_count - design.shape[1] < _MIN_DEGREES_OF_FREEDOM:
        return [{"note": f"{subject_count} children are too few for {len(levels)} groups."}]
    fit = fit_mixed_model(rows.log_volume.to_numpy(), design, rows.subject_index.to_numpy())

    # Row i of `effects` selects the difference of level i from the first level.
    effects = np.eye(len(levels), design.shape[1], -1)
    ranges = rows.groupby("group").age_months.agg(["min", "max"]).loc[levels].to_numpy()
    subjects = [set(each) for _, each in rows.groupby("group").subject_index]
    pairs = list(itertools.combinations(range(len(levels)), 2))
    estimates = fit.estimate_contrasts(np.array([effects[j] - effects[i] for i, j in pairs]))
    results = []
    for (i, j), *log_ratios, p_value in zip(pairs, *estimates, strict=True):
        row = {"first": levels[i], "second": levels[j], "children": len(subjects[i] | subjects[j])}
        if _are_ages_alike(min(ranges[i, 1], ranges[j, 1]), max(ranges[i, 0], ranges[j, 0])):
            percentages = zip(_TEST_COLUMNS[4:7], 100 * np.expm1(log_ratios), strict=True)
            results.append(row | dict(percentages) | {"p": p_value})
        else:
            results.append(row | {"note": "Their ages do not overlap."})
    overall: dict[str, Any] = {"children": subject_count}
    if _has_age_gap(ranges):
        return [overall | {"note": "The groups' ages do not overlap."}, *results]
    overall["p"] = fit.compute_joint_p(effects[1:])
    if small_levels:
        overall["note"] = f"Without {small_levels}: a group needs {rule}."
    return [overall, *results]


def _build_group_design(rows: pd.DataFrame, levels: list[str]) -> np.ndarray:
    """Return indicators of all `levels` but the first, the age basis, then indicators of sex."""
    ages = rows.age_months.to_numpy()
    basis = AgeSpline.from_sample(ages, rows.participant_id.nunique())
    indicators = rows.group.to_numpy(str)[:, None] == np.array(levels[1:])
    design = np.column_stack([indicators, basis.compute_design(ages)])
    sexes = rows.sex.fillna("").to_numpy(str)  # an unknown sex is a level of its own
    for sex in np.unique(sexes)[1:]:
        extended = np.column_stack([design, sexes == sex])
        if np.linalg.matrix_rank(extended) == extended.shape[1]:  # unless the groups are the sexes
            design = extended
    return design


def _select_observations(sessions: pd.DataFrame, region: str) -> pd.DataFrame:
    volumes = sessions[get_volume_column(region)]
    is_usable = (volumes > 0) & sessions.age_months.notna()
    rows = sessions.loc[is_usable, ["participant_id", "age_months", "sex", "group"]]
    return rows.assign(
        log_volume=np.log(volumes[is_usable]), subject_index=rows.participant_id.factorize()[0]
    )


def _explain_small_sample(rows: pd.DataFrame) -> str | None:
    if (count := rows.participant_id.nunique()) < MIN_SUBJECT_COUNT:
        return f"It needs {MIN_SUBJECT_COUNT} children with an age and a volume, and has {count}."
    return None if np.ptp(rows.log_volume) else "Every child has the same volume."


def _are_ages_alike(younger_months: float, older_months: float) -> bool:
    """Also true if `older_months` is the smaller."""
    return older_months + AGE_OFFSET_MONTHS <= _MAX_SAME_AGE_RATIO * (
        younger_months + AGE_OFFSET_MONTHS
    )


def _has_age_gap(ranges: np.ndarray) -> bool:
    """Return whether the (youngest, oldest) `ranges` fall into sets that share no age."""
    youngest, oldest = ranges[ranges[:, 0].argsort()].T
    return not all(map(_are_ages_alike, np.maximum.accumulate(oldest)[:-1], youngest[1:]))
