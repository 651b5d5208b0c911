"""The atlas segmenter: ANTs registration of the atlas, then a mixture model with it as prior."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import apply_affine
from scipy import ndimage
from torch import Tensor

from gambas_app.anatomy import growth
from gambas_app.anatomy.atlas import load_atlas
from gambas_app.anatomy.registration import AtlasRegistration
from gambas_app.anatomy.tissues import FREESURFER, INTRACRANIAL, Tissue, make_tissue_indicator
from gambas_app.imaging.ants_bridge import ResolutionLevel, fit_warp
from gambas_app.imaging.volume import Grid, Volume, compute_fov_mask, find_bounding_box
from gambas_app.segmentation.mixture import CLASSES, CORTEX, FLUID, OUTSIDE, WHITE, MixtureModel
from gambas_app.segmentation.result import Segmentation, make_label_grid

_WARP_VOXEL_MM = 2.4  # for an adult; scaled by the relative head size
_WARP_LEVELS = [ResolutionLevel(3, 1.5, 20), ResolutionLevel(2, 0.5, 15), ResolutionLevel(1, 0, 5)]
_NEIGHBORHOOD_ITERATIONS = 2


@dataclass(frozen=True, eq=False)
class WarpedAtlas:
    """The atlas coordinates of a scan's voxels in and around the brain."""

    image: Volume  # the scan, resampled to the label grid
    mask: np.ndarray
    atlas_points: np.ndarray  # (voxels in `mask`, 3), in mm

    def sample_priors(self, groups: tuple[tuple[Tissue, ...], ...]) -> Tensor:
        """Return the (group, voxels) prior probability of each tissue group in `groups`."""
        return _sample_channels(
            _compute_group_probabilities(groups), load_atlas().tissues.grid, self.atlas_points
        )

    def build_segmentation(self, fractions: Tensor) -> Segmentation:
        """Convert the (class, voxels) `fractions` to labels and volumes.

        Each class is divided among its structures and hemispheres in proportion to the atlas
        priors.
        """
        tissue_priors = self.sample_priors(tuple((tissue,) for tissue in INTRACRANIAL)) + 1e-6
        # Fluid with no prior support is more likely a sulcus than a ventricle.
        tissue_priors[INTRACRANIAL.index(Tissue.CSF)] += 1e-3
        tissue_priors[INTRACRANIAL.index(Tissue.CORTEX)] += 1e-3
        is_right = torch.from_numpy(self.atlas_points[:, 0] > 0)
        class_indices = fractions.max(0).indices
        labels, structure_mm3 = torch.zeros(len(is_right), dtype=torch.int16), {}
        for class_index, members in enumerate(CLASSES[:OUTSIDE]):
            probabilities = tissue_priors[[INTRACRANIAL.index(tissue) for tissue in members]]
            probabilities /= probabilities.sum(0)
            member_indices = probabilities.max(0).indices
            for member_index, (tissue, probability) in enumerate(
                zip(members, probabilities, strict=True)
            ):
                tissue_mask = (class_indices == class_index) & (member_indices == member_index)
                label_values = FREESURFER[tissue]
                side_masks = (
                    (~is_right, is_right)
                    if len(label_values) == 2
                    else (torch.ones_like(is_right),)
                )
                for label, side_mask in zip(label_values, side_masks, strict=True):
                    structure_mm3[label] = (
                        float((fractions[class_index] * probability * side_mask).sum())
                        * self.image.grid.voxel_mm3
                    )
                    labels[tissue_mask & side_mask] = label
        data = np.zeros(self.mask.shape, np.int16)
        data[self.mask] = labels.numpy()
        return Segmentation(self.image.with_data(data), dict(sorted(structure_mm3.items())))


def segment_with_atlas(image: Volume, registration: AtlasRegistration) -> Segmentation:
    """Segment `image`, of any contrast, on the grid that `make_label_grid` gives."""
    warped = warp_atlas(image, registration)
    return warped.build_segmentation(fit_tissues(warped))


def warp_atlas(image: Volume, registration: AtlasRegistration) -> WarpedAtlas:
    """Register the atlas non-linearly to `image`, starting from the affine `registration`."""
    template = registration.template
    spacing = _WARP_VOXEL_MM * growth.get_relative_size(registration.age_months)
    dilated_brain = template.brain.with_data(
        ndimage.binary_dilation(template.brain.data > 0.3, iterations=4)
    )
    grid = dilated_brain.crop_to(find_bounding_box(dilated_brain.data)).grid.with_spacing(spacing)
    atlas_coordinates = torch.from_numpy(template.atlas_points).float().movedim(-1, 0)

    # An initial fit, with only the affine, estimates each tissue's intensity in this scan.
    points = grid.get_points().reshape(-1, 3)
    intensities = image.apply_gaussian(0.35 * spacing).sample_at(
        apply_affine(registration.affine, points)
    )
    atlas_points = _sample_channels(atlas_coordinates, template.brain.grid, points).T.numpy()
    priors = _sample_channels(
        _compute_group_probabilities(CLASSES), load_atlas().tissues.grid, atlas_points
    )
    values, fit_mask = torch.from_numpy(intensities), priors[OUTSIDE] < 0.99
    values = values / values[fit_mask].quantile(0.99)
    coordinates = _normalize_coordinates(points)
    model = MixtureModel.fit(
        values[fit_mask][::3], coordinates[fit_mask][::3], priors[:, fit_mask][:, ::3]
    )

    # Both images exclude the scalp, so skull-stripped scans are handled identically.
    corrected = model.correct_bias(values, coordinates)
    brain_probability = Volume(
        (1 - priors[OUTSIDE]).numpy().reshape(grid.shape), grid.affine
    ).apply_gaussian(spacing)
    brain_weight = torch.from_numpy(np.clip(6 * brain_probability.data, 0, 1)).flatten()
    background_mean = model.means[OUTSIDE]
    fov_mask = torch.from_numpy(
        compute_fov_mask(image.grid, grid.apply_transform(registration.affine))
    ).flatten()
    synthesized = model.means @ priors
    fixed = torch.where(
        fov_mask,
        background_mean + (corrected.clamp(max=model.means.max()) - background_mean) * brain_weight,
        synthesized,
    )
    image_pair = [
        Volume(array.numpy().reshape(grid.shape), grid.affine) for array in (fixed, synthesized)
    ]
    displacement = fit_warp(
        [(image_pair[0], image_pair[1])], None, _WARP_LEVELS, transform="SyN[0.25,3,0.1]"
    )

    image = _resample_to_label_grid(image, registration.volume_ml)
    mask = (
        dilated_brain.apply_transform(registration.affine).resample_to(image.grid, "nearest").data
    )
    points = apply_affine(
        np.linalg.inv(registration.affine) @ image.affine, np.argwhere(mask)
    ).astype(np.float32)
    points += _sample_channels(
        torch.from_numpy(displacement).movedim(-1, 0), grid, points
    ).T.numpy()
    atlas_points = _sample_channels(atlas_coordinates, template.brain.grid, points).T.numpy()
    is_intracranial = (
        _sample_channels(
            _compute_group_probabilities((INTRACRANIAL,)), load_atlas().tissues.grid, atlas_points
        )[0].numpy()
        > 0.002
    )
    mask[mask] = is_intracranial
    return WarpedAtlas(image, mask, atlas_points[is_intracranial])


def fit_tissues(warped: WarpedAtlas) -> Tensor:
    """Return the (class, voxels) tissue fractions of the masked voxels of `warped`."""
    priors = _relax_priors(warped.sample_priors(CLASSES))
    values = torch.from_numpy(warped.image.data[warped.mask])
    stride = max(len(values) // 100_000, 1)
    values = values / values[::stride].quantile(0.99)
    coordinates = _normalize_coordinates(warped.atlas_points)
    model = MixtureModel.fit(
        values[::stride], coordinates[::stride], priors[:, ::stride], iterations=15
    )
    corrected = model.correct_bias(values, coordinates)
    fractions = model.compute_tissue_fractions(corrected, priors)
    for _ in range(_NEIGHBORHOOD_ITERATIONS):
        neighbor_means = _average_neighbors(fractions, warped.mask)
        # White matter is not adjacent to extracerebral fluid, although a cortex-fluid mixture can
        # have its intensity.
        spatial_priors = priors * (0.15 + neighbor_means)
        spatial_priors[WHITE] *= (
            -4 * (neighbor_means[FLUID] + neighbor_means[OUTSIDE]) * priors[CORTEX].sqrt()
        ).exp()
        fractions = model.compute_tissue_fractions(
            corrected, spatial_priors / spatial_priors.sum(0)
        )
    return fractions


def _relax_priors(priors: Tensor) -> Tensor:
    """Relax the cortex, white matter and fluid `priors`, modifying the argument.

    An individual's cortical folding differs from the atlas's.
    """
    cerebrum = priors[CORTEX] + priors[WHITE]
    priors[FLUID] += 0.1 * priors[CORTEX] + 0.02 * (1 - priors[OUTSIDE])
    priors[WHITE], priors[CORTEX] = (
        priors[WHITE] + 0.15 * priors[CORTEX],
        priors[CORTEX] + 0.05 * cerebrum,
    )
    return priors / priors.sum(0)


def _average_neighbors(fractions: Tensor, mask: np.ndarray) -> Tensor:
    """Return the mean of `fractions` over the six neighbours of each voxel in `mask`."""
    voxel_indices = np.full(np.array(mask.shape) + 2, fractions.shape[1], np.int32)
    voxel_indices[1:-1, 1:-1, 1:-1][mask] = np.arange(fractions.shape[1])
    outside_fractions = torch.eye(len(fractions))[None, OUTSIDE]
    lookup_table = torch.cat([fractions.T, outside_fractions])
    neighbor_sum = torch.zeros(fractions.shape[::-1])
    for axis in range(3):
        for step in (-1, 1):
            neighbor_indices = np.roll(voxel_indices, step, axis)[1:-1, 1:-1, 1:-1][mask]
            neighbor_sum += lookup_table.index_select(0, torch.from_numpy(neighbor_indices))
    return neighbor_sum.T.contiguous() / 6


def _resample_to_label_grid(image: Volume, volume_ml: float) -> Volume:
    grid = make_label_grid(image.grid, volume_ml)
    if grid.matches(image.grid):
        return image
    return image.apply_antialiasing(float(grid.spacing.max())).resample_to(grid, "cubic")


def _normalize_coordinates(points: np.ndarray) -> Tensor:
    low, high = points.min(0), points.max(0)
    return torch.from_numpy(2 * (points - low) / (high - low) - 1).float()


def _sample_channels(channels: Tensor, grid: Grid, points: np.ndarray) -> Tensor:
    """Interpolate (channels, i, j, k) linearly at world `points`; return (channels, points)."""
    normalized_points = 2 * grid.to_index(points) / (np.array(grid.shape) - 1) - 1
    sampling_grid = torch.from_numpy(normalized_points).float().flip(-1)[None, None, None]
    return F.grid_sample(channels[None], sampling_grid, "bilinear", "border", True)[0, :, 0, 0]


@cache
def _compute_group_probabilities(groups: tuple[tuple[Tissue, ...], ...]) -> Tensor:
    """Return the (group, i, j, k) atlas probability of each tissue group in `groups`.

    The result is channels-last, because sampling reads all groups of a voxel.
    """
    atlas = load_atlas()
    assert atlas.probabilities is not None
    tissue_to_group = torch.from_numpy(
        sum((n + 1) * make_tissue_indicator(group) for n, group in enumerate(groups))
    ).long()
    index = tissue_to_group[torch.from_numpy(atlas.tissues.data).long()]
    maps = torch.zeros(*index.shape[:3], len(groups) + 1).scatter_add_(
        3, index, torch.from_numpy(atlas.probabilities)
    )
    return maps[..., 1:].movedim(-1, 0)
