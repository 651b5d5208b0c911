"""Register the atlas to the dHCP template, and write the newborn fields that ship in the package.

python scripts/build_newborn.py DHCP_T2W DHCP_TISSUES LABEL_MAP

LABEL_MAP receives the template's own anatomy, which `scripts/train_unet.py` learns from.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import linalg, ndimage

from gambas_app.anatomy import growth
from gambas_app.anatomy.atlas import load_atlas
from gambas_app.anatomy.newborn import NewbornFields, save_newborn_fields
from gambas_app.anatomy.shape import HeadShape, compute_head_warp
from gambas_app.anatomy.tissues import BRAIN_TISSUE, DEEP_GRAY, Tissue, make_tissue_indicator
from gambas_app.assets.files import NEWBORN
from gambas_app.imaging.ants_bridge import ResolutionLevel, fit_linear, fit_warp
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.volume import Grid, Volume

WORKING_GRID = Grid.from_center(np.zeros(3), (80, 104, 88), 2.0)
FIELD_GRID = Grid.from_center(np.zeros(3), (56, 68, 60), 3.5)
LABEL_GRID = Grid.from_center(np.array([0, 0, -5.0]), (176, 220, 190))
CEREBELLUM = (Tissue.CEREBELLAR_CORTEX, Tissue.CEREBELLAR_WHITE)
# The tissues that each dHCP label may contain. The first is the default.
TISSUES_BY_LABEL = {
    0: (Tissue.BACKGROUND, *range(Tissue.EYE, len(Tissue))),
    1: (Tissue.CORTEX, Tissue.HIPPOCAMPUS, Tissue.AMYGDALA),
    2: (Tissue.WHITE, *DEEP_GRAY, Tissue.HIPPOCAMPUS, Tissue.AMYGDALA),
    3: (Tissue.WHITE, Tissue.HIPPOCAMPUS, Tissue.AMYGDALA),
    4: (Tissue.BRAINSTEM, Tissue.VENTRAL_DC, Tissue.CEREBELLAR_WHITE),
    5: CEREBELLUM,
    6: CEREBELLUM,
    7: (Tissue.LATERAL_VENTRICLE,),
    8: (Tissue.LATERAL_VENTRICLE,),
    9: (Tissue.CSF, Tissue.THIRD_VENTRICLE, Tissue.FOURTH_VENTRICLE),
}
MIXED_LABELS = (2, 4)  # in the others, the atlas must be surer to overrule the default
# Registration channels: dHCP labels, and the tissues that correspond to them.
CHANNELS = [
    (range(1, 10), range(Tissue.WHITE, Tissue.EYE)),
    ((9,), TISSUES_BY_LABEL[9]),
    ((7, 8), (Tissue.LATERAL_VENTRICLE,)),
    ((5, 6), CEREBELLUM),
    ((2, 3), (Tissue.WHITE, *DEEP_GRAY)),
]
AFFINE_LEVELS = [ResolutionLevel(3, 3, 40), ResolutionLevel(2, 1.5, 20)]
WARP_LEVELS = [ResolutionLevel(3, 3, 25), ResolutionLevel(2, 1.5, 20), ResolutionLevel(1, 0, 6)]


def symmetrize(data: np.ndarray) -> np.ndarray:
    """Average a scalar field, or a field of vectors (i, j, k, 3), with its mirror image."""
    mirrored = data[::-1] * np.float32([-1, 1, 1]) if data.ndim == 4 else data[::-1]
    return (data + mirrored) / 2


def move_to_head_coordinates(labels: Volume, image: Volume, atlas_image: Volume) -> np.ndarray:
    """Return the similarity transform from the world of `image` and `labels` to `atlas_image`."""
    center = labels.grid.to_world(np.argwhere(labels.data).mean(0))
    volume_ml = np.count_nonzero(labels.data) * labels.grid.voxel_mm3 / 1000
    scale = (growth.get_typical_icv_ml(growth.ADULT_MONTHS) / volume_ml) ** (1 / 3)
    transform = np.diag([scale, scale, scale, 1])
    transform[:3, 3] = -scale * center
    affine = fit_linear(
        atlas_image,
        image.apply_transform(transform).downsample_to(2.0),
        atlas_image.with_data(ndimage.binary_dilation(atlas_image.data > 0.1, iterations=4)),
        np.eye(4),
        "Affine",
        AFFINE_LEVELS,
        "GC[{},{},1,1,None]",
    )
    return linalg.block_diag(linalg.polar(affine[:3, :3])[0].T, 1) @ transform


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("t2w", "tissues", "label_map"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    t2w, labels = (load_volume(path).reorient() for path in (arguments.t2w, arguments.tissues))
    t2w = t2w.with_data(t2w.data * (labels.data > 0) / np.median(t2w.data[labels.data == 7]))

    atlas, signal = load_atlas(), growth.get_t2w_intensities(0)
    warp = compute_head_warp(atlas, replace(HeadShape.for_age(0), newborn_weight=0))
    points = WORKING_GRID.get_points()

    def render_atlas(values: np.ndarray, head_points: np.ndarray) -> np.ndarray:
        return atlas.map_tissue_values(values).sample_at(warp.map_to_source(head_points))

    brain_signal = signal * make_tissue_indicator(CHANNELS[0][1])
    atlas_image = Volume(render_atlas(brain_signal, points), WORKING_GRID.affine)
    transform = move_to_head_coordinates(labels, t2w, atlas_image)
    t2w, labels = t2w.apply_transform(transform), labels.apply_transform(transform)

    def render_dhcp(data: np.ndarray) -> Volume:
        sampled = labels.with_data(data).apply_gaussian(1.3).resample_to(WORKING_GRID)
        return sampled.with_data(symmetrize(sampled.data))

    pairs = [
        (
            render_dhcp(np.isin(labels.data, dhcp_labels)),
            atlas_image.with_data(render_atlas(make_tissue_indicator(tissues), points)),
        )
        for dhcp_labels, tissues in CHANNELS
    ]
    displacement = Volume(
        symmetrize(fit_warp(pairs, None, WARP_LEVELS, transform="SyN[0.3,3,0.5]")),
        WORKING_GRID.affine,
    )

    # Divide each dHCP label among its tissues, by the registered atlas.
    label_points = LABEL_GRID.get_points()
    source_points = warp.map_to_source(label_points + displacement.sample_at(label_points))
    dhcp_labels = labels.resample_to(LABEL_GRID, "nearest").data
    tissues = np.zeros(LABEL_GRID.shape, np.uint8)
    for label, members in TISSUES_BY_LABEL.items():
        mask = dhcp_labels == label
        probabilities = [
            atlas.map_tissue_values(make_tissue_indicator([tissue])).sample_at(source_points[mask])
            for tissue in members
        ]
        if label == 0:  # the skull closes around the template's brain
            probabilities[members.index(Tissue.BONE)] += atlas.intracranial.sample_at(
                source_points[mask]
            )
        else:
            probabilities[0] = np.maximum(probabilities[0], 0.05 if label in MIXED_LABELS else 0.35)
        tissues[mask] = np.take(members, np.argmax(probabilities, axis=0))

    # The real signal, relative to that of the labels.
    brain_tissue = Volume(BRAIN_TISSUE[tissues], LABEL_GRID.affine)
    expected = brain_tissue.with_data(brain_signal[tissues]).apply_gaussian(0.8).data
    log_ratio = np.log((t2w.resample_to(LABEL_GRID).data + 0.05) / (expected + 0.05))
    log_ratio -= np.median(log_ratio[tissues == Tissue.CORTEX])
    interior = ndimage.binary_erosion(brain_tissue.data, iterations=2)
    weighted_sum, weight = (
        brain_tissue.with_data(data).apply_gaussian(2.0).resample_to(FIELD_GRID).data
        for data in (log_ratio * interior, interior)
    )
    fields = NewbornFields(
        displacement.resample_to(FIELD_GRID, extend=True),
        Volume(symmetrize(weighted_sum / (weight + 0.05)), FIELD_GRID.affine),
    )
    save_newborn_fields(fields, NEWBORN)
    residual = log_ratio - fields.log_signal.sample_at(label_points)
    residual *= ndimage.binary_erosion(brain_tissue.data)  # borders are partial volumes of CSF
    size = growth.get_relative_size(0)
    np.savez_compressed(
        arguments.label_map,
        tissues=tissues,
        texture=np.exp(residual).astype(np.float16),
        is_right=label_points[..., 0] > 0,
        affine=np.diag([size, size, size, 1]) @ LABEL_GRID.affine,
    )


if __name__ == "__main__":
    main()
