"""Expectation-maximisation of tissue intensities and a bias field, with a spatial prior.

The mixture has pure and partial-volume components, such as part cortex and part CSF. Without the
latter, a boundary voxel would be assigned to a tissue of intermediate intensity, or would inflate
the CSF variance until it was classified as CSF. All intracranial tissues share one noise level.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gambas_app.anatomy.tissues import FLUIDS, INTRACRANIAL, Tissue

# Tissues that share one mean intensity.
CLASSES = (
    (Tissue.WHITE,),
    (Tissue.CORTEX, Tissue.HIPPOCAMPUS, Tissue.AMYGDALA),
    FLUIDS,
    (Tissue.CAUDATE, Tissue.PUTAMEN, Tissue.ACCUMBENS),
    (Tissue.THALAMUS,),
    (Tissue.PALLIDUM, Tissue.VENTRAL_DC),
    (Tissue.CEREBELLAR_CORTEX,),
    (Tissue.CEREBELLAR_WHITE,),
    (Tissue.BRAINSTEM,),
    tuple(tissue for tissue in Tissue if tissue not in INTRACRANIAL),
)
WHITE, CORTEX, FLUID, STRIATUM, THALAMUS, PALLIDUM, CEREBELLUM, _, BRAINSTEM, OUTSIDE = range(
    len(CLASSES)
)
_BOUNDARIES = (
    (CORTEX, FLUID), (CORTEX, WHITE), (WHITE, FLUID), (STRIATUM, FLUID), (THALAMUS, FLUID),
    (CEREBELLUM, FLUID), (BRAINSTEM, FLUID), (FLUID, OUTSIDE), (CORTEX, OUTSIDE), (CEREBELLUM, OUTSIDE),
)  # fmt: skip
_BOUNDARY_WEIGHTS = {(WHITE, FLUID): 0.1}
_MIXING_FRACTIONS = (0.3, 0.7)
_SCALP_PROBABILITY = 0.25  # scalp's prior just outside the brain; the remainder is dark
_BIAS_DEGREE = 3


def _build_component_fractions() -> Tensor:
    """Return the (component, class) fraction of each class in each mixture component."""
    pure = torch.eye(len(CLASSES))
    mixed = [
        fraction * pure[a] + (1 - fraction) * pure[b]
        for a, b in _BOUNDARIES
        for fraction in _MIXING_FRACTIONS
    ]
    return torch.cat([pure, torch.stack(mixed)])


COMPONENT_FRACTIONS = _build_component_fractions()


@dataclass
class MixtureModel:
    """A partial-volume intensity model with a polynomial bias field."""

    means: Tensor  # per class, relative to the image's 99th percentile
    noise: float
    bias: Tensor  # polynomial coefficients of the log bias field

    @classmethod
    def fit(cls, values: Tensor, coordinates: Tensor, priors: Tensor, iterations: int = 12) -> Self:
        """Fit the model to the (voxels,) intensities `values` in `iterations` EM steps.

        `coordinates` is (voxels, 3) in [-1, 1], and `priors` is (class, voxels).
        """
        basis = _compute_polynomial_basis(coordinates)
        confidence = priors**6
        means = (confidence @ values) / confidence.sum(1).clamp(min=1e-6)
        means[OUTSIDE] = values[priors[OUTSIDE] > 0.5].quantile(0.2)
        model = cls(means, 0.1 * float(means[CORTEX]), torch.zeros(basis.shape[1]))
        weights, is_intracranial = (
            _compute_component_priors(priors),
            COMPONENT_FRACTIONS[:, OUTSIDE] == 0,
        )
        for _ in range(iterations):
            corrected = values / (basis @ model.bias).exp()
            responsibilities = model._compute_responsibilities(corrected, weights)[:-1]
            # Least-squares class means over the pure and partial-volume components.
            counts = responsibilities.sum(1)
            normal_matrix = COMPONENT_FRACTIONS.T @ (
                counts[:, None] * COMPONENT_FRACTIONS
            ) + 1e-3 * torch.eye(len(CLASSES))
            model.means = torch.linalg.solve(
                normal_matrix,
                COMPONENT_FRACTIONS.T @ (responsibilities @ corrected) + 1e-3 * model.means,
            )
            component_means = (COMPONENT_FRACTIONS @ model.means)[is_intracranial, None]
            precision = (
                responsibilities[is_intracranial]
                / model._compute_noise_scales()[is_intracranial, None] ** 2
            )
            variance = (precision * (corrected - component_means) ** 2).sum() / counts[
                is_intracranial
            ].sum()
            model.noise = max(float(variance.sqrt()), 0.005)
            # One Gauss-Newton step on the logarithm of the bias.
            weighted_residual = (precision * component_means * (corrected - component_means)).sum(0)
            hessian = basis.T @ (basis * (precision * component_means**2).sum(0)[:, None])
            ridge = 1e-4 * hessian.diagonal().max() * torch.eye(len(model.bias))
            model.bias += torch.linalg.solve(
                hessian + ridge, basis.T @ weighted_residual - ridge @ model.bias
            )
        return model

    def correct_bias(self, values: Tensor, coordinates: Tensor) -> Tensor:
        """Return `values` divided by the bias field at the (voxels, 3) `coordinates`."""
        bias_chunks = [
            (_compute_polynomial_basis(chunk) @ self.bias).exp()
            for chunk in coordinates.split(2**16)
        ]
        return values / torch.cat(bias_chunks)

    def compute_tissue_fractions(self, corrected: Tensor, priors: Tensor) -> Tensor:
        """Return the expected (class, voxels) fractions, given `corrected` values and `priors`."""
        to_classes = torch.cat([COMPONENT_FRACTIONS, COMPONENT_FRACTIONS[None, OUTSIDE]]).T
        chunks = zip(corrected.split(2**14), priors.split(2**14, 1), strict=True)
        return torch.cat(
            [
                to_classes @ self._compute_responsibilities(v, _compute_component_priors(p))
                for v, p in chunks
            ],
            1,
        )

    def _compute_noise_scales(self) -> Tensor:
        """Return each component's standard deviation as a multiple of the noise.

        A partial-volume component is wider because it represents a range of mixing fractions.
        """
        class_means = torch.where(COMPONENT_FRACTIONS > 0, self.means, torch.nan)
        contrast = class_means.nan_to_num(-9).amax(1) - class_means.nan_to_num(9).amin(1)
        extra_deviation = 0.12 * contrast
        extra_deviation[FLUID] = 0.06 * self.means[FLUID]
        return (1 + (extra_deviation / self.noise) ** 2).sqrt()

    def _compute_responsibilities(self, corrected: Tensor, weights: Tensor) -> Tensor:
        """Return the (component, voxels) responsibilities.

        The last component is scalp, which may have any intensity.
        """
        deviations = (self.noise * self._compute_noise_scales())[:, None]
        distance = (corrected - (COMPONENT_FRACTIONS @ self.means)[:, None]) / deviations
        if self.means[FLUID] > self.means[CORTEX]:  # on T2w, no tissue is brighter than fluid
            distance[FLUID].clamp_(max=1)
        # Student's t with 7 degrees of freedom makes the fit robust to lesions.
        likelihood = 0.385 / deviations / (1 + distance.square() / 7).square().square()
        scalp = (
            weights[None, OUTSIDE] * _SCALP_PROBABILITY * (-2 * corrected.clamp(min=0)).exp() * 2
        )
        joint = torch.cat([weights * likelihood, scalp]) + 1e-20
        return joint / joint.sum(0)


def _compute_component_priors(priors: Tensor) -> Tensor:
    """Return the component priors: a boundary is probable where both its classes are."""
    boundary_priors = [
        _BOUNDARY_WEIGHTS.get((a, b), 0.6) * (priors[a] * priors[b]) ** 0.75 for a, b in _BOUNDARIES
    ]
    return torch.cat(
        [priors, torch.stack(boundary_priors).repeat_interleave(len(_MIXING_FRACTIONS), 0)]
    )


def _compute_polynomial_basis(coordinates: Tensor) -> Tensor:
    """Return the (voxels, terms) polynomial basis at `coordinates`.

    It has no constant term, because the class means set the overall intensity.
    """
    powers = coordinates.T[None] ** torch.arange(_BIAS_DEGREE + 1)[:, None, None]
    degrees = itertools.product(range(_BIAS_DEGREE + 1), repeat=3)
    terms = [
        powers[i, 0] * powers[j, 1] * powers[k, 2]
        for i, j, k in degrees
        if 0 < i + j + k <= _BIAS_DEGREE
    ]
    return torch.stack(terms, 1)
