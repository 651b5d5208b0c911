"""Loading of whole-head FreeSurfer label maps, such as SynthSeg's training maps."""

from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from gambas_app.anatomy.head import TissueMap
from gambas_app.anatomy.tissues import RIGHT_LABELS, Tissue, convert_labels_to_tissues
from gambas_app.errors import DataError
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.volume import Volume, find_bounding_box

# Centroids in mm of the right structures of a head aligned with the AC-PC line.
_LANDMARKS = {
    Tissue.WHITE: (27, -20, 16),
    Tissue.CORTEX: (30, -19, 14),
    Tissue.CEREBELLAR_CORTEX: (23, -60, -35),
    Tissue.THALAMUS: (12, -18, 5),
    Tissue.CAUDATE: (15, 7, 9),
    Tissue.PUTAMEN: (26, 0, 0),
    Tissue.HIPPOCAMPUS: (25, -21, -13),
    Tissue.AMYGDALA: (23, -4, -17),
}


def load_label_map(path: Path) -> TissueMap:
    """Load the FreeSurfer label map at `path` as tissues, cropped to the head and in the atlas's pose."""
    labels = load_volume(path).reorient()
    tissues = labels.with_data(convert_labels_to_tissues(labels.data))
    if (
        not {Tissue.WHITE, Tissue.CORTEX} <= set(np.unique(tissues.data[::4, ::4, ::4]))
        or (labels.data % 1).any()
    ):
        raise DataError(
            f"{path}: is not a FreeSurfer label map: expected integer labels that include white "
            "matter (2, 41) and cortex (3, 42). Use a label map such as SynthSeg's output."
        )
    box = find_bounding_box(tissues.data > 0, 2)
    tissues, is_right = tissues.crop_to(box).reorient(), np.isin(labels.data[box], RIGHT_LABELS)
    return TissueMap(tissues.apply_transform(_estimate_pose(tissues, is_right)), is_right=is_right)


def _estimate_pose(tissues: Volume, is_right: np.ndarray) -> np.ndarray:
    """Return the rigid transform that takes the centroids in `tissues` to `_LANDMARKS`."""
    stride = (slice(None, None, 2),) * 3
    pairs = [
        (tissues.grid.to_world(2 * indices.mean(0)), (x if side else -x, y, z))
        for tissue, (x, y, z) in _LANDMARKS.items()
        for side in (False, True)
        if len(
            indices := np.argwhere((tissues.data[stride] == tissue) & (is_right[stride] == side))
        )
    ]
    centroids, expected = np.array(pairs).swapaxes(0, 1)
    # The unit vectors keep the header's pose about any axis that the landmarks do not determine.
    rotation, _ = Rotation.align_vectors(
        np.vstack([expected - expected.mean(0), 5 * np.eye(3)]),
        np.vstack([centroids - centroids.mean(0), 5 * np.eye(3)]),
    )
    return from_matvec(rotation.as_matrix(), expected.mean(0) - rotation.apply(centroids.mean(0)))
