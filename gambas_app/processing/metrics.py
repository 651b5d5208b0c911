"""Score an image and its labels against a coregistered reference scan."""

import numpy as np

from gambas_app.evaluation.image_metrics import Scores, score_image
from gambas_app.evaluation.label_metrics import make_undefined_scores, score_labels
from gambas_app.evaluation.lpips_files import load_lpips
from gambas_app.imaging.volume import Grid, Volume, compute_fov_mask
from gambas_app.processing.geometry import ScanGeometry


def compute_metrics(
    geometry: ScanGeometry,
    reference_grid: Grid,
    images: tuple[Volume, Volume] | None,
    labels: tuple[Volume, Volume] | None,
) -> dict[str, dict[str, Scores]]:
    """Return the `image_scores` of `images` and the `label_scores` of `labels`, by region.

    Each is a (prediction, reference) pair on `geometry.grid`, or None. Only voxels inside both
    the low-field scan and `reference_grid`, the reference scan's original grid, are scored.
    """
    fov_mask = geometry.make_fov_mask() & compute_fov_mask(reference_grid, geometry.grid)
    metrics = {}
    if images:
        regions = make_regions(fov_mask, geometry.head.make_brain_mask(geometry.grid))
        metrics["image_scores"] = score_image(images[0].data, images[1].data, regions, load_lpips())
    if labels:
        prediction, reference = ((each.data * fov_mask).astype(np.int16) for each in labels)
        scores = score_labels(prediction, reference, geometry.grid.spacing)
        metrics["label_scores"] = scores | make_undefined_scores(labels[0].data, labels[1].data)
    return metrics


def make_regions(fov_mask: np.ndarray, brain_mask: np.ndarray) -> dict[str, np.ndarray]:
    """Return the regions of the image metrics: `fov_mask`, and `brain_mask` within it."""
    return {"field of view": fov_mask, "brain": fov_mask & brain_mask}
