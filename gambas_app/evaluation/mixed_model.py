"""A linear model with a random intercept for each subject, fitted by REML.

statsmodels' `MixedLM` loops over the subjects, and takes seconds for each volume of a large study.
With one random intercept, REML has a single parameter. Given its estimate, statsmodels' least
squares on the whitened data gives the same fit, which tests/test_growth.py checks.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from statsmodels.regression.linear_model import OLS

_MAX_CORRELATION = 0.9999  # between two visits of a subject


class Estimates(NamedTuple):
    """Linear combinations of coefficients, with 95 % confidence limits and two-sided p-values."""

    values: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    p_values: np.ndarray


class MixedModelFit(NamedTuple):
    """The fixed effects, their covariance, and the SD of one observation about them."""

    coefficients: np.ndarray
    covariance: np.ndarray
    total_sd: float  # between and within subjects
    degrees_of_freedom: (
        int  # subjects minus coefficients, which is conservative for repeated visits
    )

    def estimate_contrasts(self, contrasts: np.ndarray) -> Estimates:
        """Estimate and t-test each row of `contrasts`, (contrast, coefficient)."""
        values = contrasts @ self.coefficients
        errors = np.sqrt(((contrasts @ self.covariance) * contrasts).sum(1))
        margins = stats.t.ppf(0.975, self.degrees_of_freedom) * errors
        p_values = 2 * stats.t.sf(np.abs(values) / errors, self.degrees_of_freedom)
        return Estimates(values, values - margins, values + margins, p_values)

    def compute_joint_p(self, contrasts: np.ndarray) -> float:
        """Return the p-value of the F-test that every row of `contrasts` is zero."""
        values = contrasts @ self.coefficients
        statistic = values @ np.linalg.solve(contrasts @ self.covariance @ contrasts.T, values)
        return float(stats.f.sf(statistic / len(values), len(values), self.degrees_of_freedom))


def fit_mixed_model(values: np.ndarray, design: np.ndarray, subjects: np.ndarray) -> MixedModelFit:
    """Fit `values` to the full-rank `design` (observation, coefficient). `subjects` are labels."""
    _, indices, counts = np.unique(subjects, return_inverse=True, return_counts=True)
    data = np.column_stack([design, values])
    means = np.stack([np.bincount(indices, column) for column in data.T], 1) / counts[:, None]

    def whiten_data(correlation: float) -> tuple[np.ndarray, float]:
        """Return `data` with independent errors, and the log determinant of their covariance."""
        variance_ratios = 1 + counts * correlation / (1 - correlation)
        shrinkage = 1 - variance_ratios**-0.5
        return data - (shrinkage[:, None] * means)[indices], np.log(variance_ratios).sum()

    def compute_deviance(correlation: float) -> float:
        whitened, log_determinant = whiten_data(correlation)
        *log_diagonal, log_residual_norm = np.log(np.abs(np.diag(np.linalg.qr(whitened, "r"))))
        residual_count = len(values) - design.shape[1]
        return 2 * (residual_count * log_residual_norm + sum(log_diagonal)) + log_determinant

    correlation = 0.0
    if counts.max() > 1:
        correlation = optimize.minimize_scalar(compute_deviance, bounds=(0, _MAX_CORRELATION)).x
    whitened = whiten_data(correlation)[0]
    fit = OLS(whitened[:, -1], whitened[:, :-1], hasconst=False).fit()
    total_sd = float(np.sqrt(fit.scale / (1 - correlation)))
    return MixedModelFit(fit.params, fit.cov_params(), total_sd, len(counts) - design.shape[1])
