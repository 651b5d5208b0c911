"""Group statistics. Callers pass one value per subject, which is the unit of analysis."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special, stats

AGE_OFFSET_MONTHS = 6.0
_MAX_ROBUST_Z_SCORE = 3.5
_MIN_INTERVAL_SAMPLE_SIZE = 3
_MAX_EXACT_SAMPLE_SIZE = 8  # SciPy's
_MIN_OUTLIER_SAMPLE_SIZE = 8


class Summary(NamedTuple):
    """The subject count (`children`), mean, sample SD and 95 % confidence interval of the mean."""

    children: int
    mean: float
    sd: float
    ci_low: float
    ci_high: float


class Agreement(NamedTuple):
    """The subject count (`children`), Lin's concordance, bias and 95 % limits of agreement."""

    children: int
    concordance: float
    bias: float
    limit_low: float
    limit_high: float


def summarize_values(
    values: np.ndarray, possible_range: tuple[float, float] = (-np.inf, np.inf)
) -> Summary:
    """Summarise `values`, using Student's t for the interval.

    Undefined statistics are NaN. So is an interval of too few values, or beyond `possible_range`.
    """
    count = len(values)
    mean = float(values.mean()) if count else np.nan
    if count < 2:
        return Summary(count, mean, np.nan, np.nan, np.nan)
    sd = float(values.std(ddof=1))
    margin = float(special.stdtrit(count - 1, 0.975) * sd / np.sqrt(count))
    is_possible = possible_range[0] <= mean - margin and mean + margin <= possible_range[1]
    if count < _MIN_INTERVAL_SAMPLE_SIZE or not is_possible:
        margin = np.nan
    return Summary(count, mean, sd, mean - margin, mean + margin)


def compute_wilcoxon_p(differences: np.ndarray) -> float:
    """Return the two-sided signed-rank p-value of the non-zero `differences`, or NaN if under 2."""
    differences = differences[differences != 0]
    return float(stats.wilcoxon(differences).pvalue) if len(differences) > 1 else np.nan


def compute_mann_whitney_p(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided p-value for `first` against `second`, or NaN if either has under 2.

    Large samples without ties get SciPy's normal approximation without its overhead, since 25
    sites need thousands of tests.
    """
    if min(len(first), len(second)) < 2:
        return np.nan
    total, product = len(first) + len(second), len(first) * len(second)
    values = np.concatenate([first, second])
    values.sort()
    if min(len(first), len(second)) <= _MAX_EXACT_SAMPLE_SIZE or (values[1:] == values[:-1]).any():
        return float(stats.mannwhitneyu(first, second).pvalue)
    rank_sum = int(values.searchsorted(first).sum()) + len(first)
    deviation = abs(rank_sum - len(first) * (total + 1) / 2)
    return min(math.erfc((deviation - 0.5) / math.sqrt(product * (total + 1) / 6)), 1.0)


def compute_agreement(prediction: np.ndarray, reference: np.ndarray) -> Agreement:
    """Measure the agreement of the paired values in `prediction` and `reference`.

    Lin's concordance is 2 cov / (var + var + bias^2), and the Bland-Altman limits are bias +- 1.96
    SD.
    """
    difference = summarize_values(prediction - reference)
    covariance = np.mean((prediction - prediction.mean()) * (reference - reference.mean()))
    denominator = prediction.var() + reference.var() + difference.mean**2
    concordance = (
        float(2 * covariance / denominator) if len(prediction) > 2 and denominator else np.nan
    )
    margin = 1.96 * difference.sd if len(prediction) >= _MIN_INTERVAL_SAMPLE_SIZE else np.nan
    return Agreement(
        len(prediction),
        concordance,
        difference.mean,
        difference.mean - margin,
        difference.mean + margin,
    )


def transform_ages(ages_months: np.ndarray) -> np.ndarray:
    """Return -1 / (`ages_months` + 6), in which the logarithm of a brain volume is almost linear."""
    return -1 / (ages_months + AGE_OFFSET_MONTHS)


def find_outliers(values: np.ndarray, ages_months: np.ndarray) -> np.ndarray:
    """Mask the `values` over 3.5 robust SDs from their Theil-Sen line on `ages_months`.

    The line is on `transform_ages`, which levels off, or on log(age + 3), whichever fits better.
    """
    if len(values) < _MIN_OUTLIER_SAMPLE_SIZE:
        return np.zeros(len(values), bool)
    scales = (transform_ages(ages_months), np.log(ages_months + 3))
    deviations = min((_compute_deviations(values, each) for each in scales), key=np.mean)
    robust_sd = 1.4826 * np.median(deviations)
    return (deviations > _MAX_ROBUST_Z_SCORE * robust_sd) & (robust_sd > 0)


def _compute_deviations(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    stride = -(-len(values) // 300)  # Theil-Sen is quadratic in the sample size
    order = np.argsort(positions)[::stride]
    if np.ptp(positions[order]):
        values = values - stats.theilslopes(values[order], positions[order]).slope * positions
    return np.abs(values - np.median(values))
