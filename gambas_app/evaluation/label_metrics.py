"""Overlap and surface distance metrics between a predicted and a reference label map."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage, spatial

from gambas_app.anatomy.structures import OTHER_CSF_LABEL, REGIONS
from gambas_app.evaluation.image_metrics import Scores

METRICS = ("dice", "surface_distance_mm", "hausdorff95_mm")


def compute_dice(prediction: np.ndarray, reference: np.ndarray) -> float:
    """Return 2 |A and B| / (|A| + |B|) for the masks `prediction` and `reference`."""
    return 2 * int((prediction & reference).sum()) / (int(prediction.sum()) + int(reference.sum()))


def compute_surface_distances(
    prediction: np.ndarray, reference: np.ndarray, spacing: np.ndarray
) -> np.ndarray:
    """Return the distance in mm from each border voxel of either mask to the other's border.

    `prediction` and `reference` are boolean masks with voxels of `spacing` mm.
    """
    borders = [mask & ~ndimage.binary_erosion(mask) for mask in (prediction, reference)]
    common_border = borders[0] & borders[1]
    distances = [np.zeros(2 * int(common_border.sum()))]
    for source, target in (borders, borders[::-1]):
        tree = spatial.KDTree(
            np.argwhere(target) * spacing, balanced_tree=False, compact_nodes=False
        )
        distances.append(tree.query(np.argwhere(source & ~common_border) * spacing)[0])
    return np.concatenate(distances)


def make_undefined_scores(*label_maps: np.ndarray) -> dict[str, Scores]:
    """Return None for every score of the `REGIONS` that one of `label_maps` cannot represent.

    These are the regions that include `OTHER_CSF_LABEL`, if a map has no voxel with that label.
    Pass the maps before masking, and let the result override that of `score_labels`.
    """
    if all(OTHER_CSF_LABEL in label_map for label_map in label_maps):
        return {}
    return {
        name: dict.fromkeys(METRICS)
        for name, labels in REGIONS.items()
        if OTHER_CSF_LABEL in labels
    }


def score_labels(
    prediction: np.ndarray,
    reference: np.ndarray,
    spacing: np.ndarray,
    regions: Mapping[str, Sequence[int]] = REGIONS,
) -> dict[str, Scores]:
    """Score `prediction` against `reference` for the labels of each of `regions`.

    `spacing` is the voxel size in mm. A region absent from both maps is omitted. If it is absent
    from one, Dice is 0 and the distances are None.
    """
    boxes = [
        *enumerate(ndimage.find_objects(prediction), 1),
        *enumerate(ndimage.find_objects(reference), 1),
    ]
    scores: dict[str, Scores] = {}
    for name, region_labels in regions.items():
        if not (region_boxes := [box for label, box in boxes if box and label in region_labels]):
            continue
        box = tuple(
            slice(
                min(axis_slice.start for axis_slice in axis),
                max(axis_slice.stop for axis_slice in axis),
            )
            for axis in zip(*region_boxes, strict=True)
        )
        prediction_mask, reference_mask = (
            np.isin(labels[box], region_labels, kind="table") for labels in (prediction, reference)
        )
        scores[name] = dict.fromkeys(METRICS) | {
            "dice": compute_dice(prediction_mask, reference_mask)
        }
        if prediction_mask.any() and reference_mask.any():
            distances = compute_surface_distances(prediction_mask, reference_mask, spacing)
            scores[name]["surface_distance_mm"] = float(distances.mean())
            scores[name]["hausdorff95_mm"] = float(np.percentile(distances, 95))
    return scores
