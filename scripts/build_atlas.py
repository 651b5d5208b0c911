"""Average SynthSeg's training maps 01 to 17 into the atlas that ships in the package.

python scripts/build_atlas.py LABEL_MAPS
"""

import argparse
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import linalg, ndimage

from gambas_app.anatomy.atlas import save_atlas
from gambas_app.anatomy.label_maps import load_label_map
from gambas_app.anatomy.tissues import (
    INTRACRANIAL,
    Tissue,
    make_tissue_indicator,
    make_tissue_vector,
)
from gambas_app.assets.files import ATLAS
from gambas_app.imaging.ants_bridge import ResolutionLevel, fit_linear, fit_warp
from gambas_app.imaging.volume import Grid, Volume

TRAINING_MAP_NUMBERS = range(1, 18)  # 18 to 20 are held out for testing
ATLAS_CENTER = np.array([0, -12.0, 0])
ATLAS_GRID = Grid.from_center(ATLAS_CENTER, (128, 164, 144), 1.5)
WORKING_GRID = Grid.from_center(np.array([0, -12.0, 2]), (88, 112, 96), 2.0)
WARP_SCHEDULES = (
    [ResolutionLevel(3, 3, 20), ResolutionLevel(2, 1.5, 10), ResolutionLevel(1, 0, 1)],
    [ResolutionLevel(3, 3, 20), ResolutionLevel(2, 1.5, 18), ResolutionLevel(1, 0, 8)],
)

# A synthetic contrast in which adjacent tissues have different intensities.
CONTRAST = 0.55 * make_tissue_indicator(INTRACRANIAL) + make_tissue_vector(
    {
        **dict.fromkeys((Tissue.WHITE, Tissue.CEREBELLAR_WHITE, Tissue.BRAINSTEM), 0.45),
        **dict.fromkeys((Tissue.PALLIDUM, Tissue.VENTRAL_DC, Tissue.THALAMUS), 0.15),
        **dict.fromkeys((Tissue.LATERAL_VENTRICLE, Tissue.THIRD_VENTRICLE), -0.5),
        **dict.fromkeys((Tissue.CSF, Tissue.FOURTH_VENTRICLE), -0.35),
        **dict.fromkeys((Tissue.SOFT_TISSUE, Tissue.SKIN, Tissue.MUCOSA), 0.15),
        **dict.fromkeys((Tissue.BONE, Tissue.MARROW, Tissue.VESSEL), -0.15),
        Tissue.SPINAL_CORD: 0.8,
        Tissue.EYE: 0.5,
    }
)


def compute_symmetric_mean(images: list[np.ndarray]) -> Volume:
    """Return the left-right symmetric mean of `images`, which are on `WORKING_GRID`."""
    mean = np.mean(images, axis=0)
    return Volume((mean + mean[::-1]) / 2, WORKING_GRID.affine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("label_maps", type=Path, help="SynthSeg's data/training_label_maps")
    label_map_directory = parser.parse_args().label_maps
    heads = [
        load_label_map(label_map_directory / f"training_seg_{number:02}.nii.gz")
        for number in TRAINING_MAP_NUMBERS
    ]
    images = [head.map_tissue_values(CONTRAST).apply_gaussian(0.7) for head in heads]
    affines = [np.eye(4) for _ in heads]
    points = WORKING_GRID.get_points()

    def resample_volumes(volumes: list[Volume]) -> list[np.ndarray]:
        return [
            volume.sample_at(apply_affine(affine, points))
            for volume, affine in zip(volumes, affines, strict=True)
        ]

    for _ in range(2):
        mean = compute_symmetric_mean(resample_volumes(images))
        intracranial_mask = (
            compute_symmetric_mean(resample_volumes([head.intracranial for head in heads])).data
            > 0.5
        )
        mask = mean.with_data(ndimage.binary_dilation(intracranial_mask, iterations=4))
        levels, metric = (
            [ResolutionLevel(4, 4, 30), ResolutionLevel(3, 2, 15)],
            "GC[{},{},1,1,None]",
        )
        affines = [
            fit_linear(mean, image.downsample_to(2), mask, np.eye(4), "Affine", levels, metric)
            for image in images
        ]
        # Remove the mean scaling of the affines, so that the atlas has the average size.
        mean_scaling = np.mean([linalg.polar(affine[:3, :3])[1] for affine in affines], axis=0)
        affines = [affine @ np.diag([*1 / mean_scaling.diagonal(), 1]) for affine in affines]

    registered = [Volume(data, WORKING_GRID.affine) for data in resample_volumes(images)]
    mean = compute_symmetric_mean([image.data for image in registered])
    for levels in WARP_SCHEDULES:
        warps = np.stack(
            [
                fit_warp([(mean, image)], None, levels, transform="SyN[0.3,2,0]")
                for image in registered
            ]
        )
        warps -= warps.mean(axis=0)  # zero mean displacement gives the atlas the average shape
        mean = compute_symmetric_mean(
            [image.sample_at(points + warp) for image, warp in zip(registered, warps, strict=True)]
        )
        print(
            f"Finished a registration iteration; the mean image's SD is {mean.data.std():.4f}",
            flush=True,
        )

    # Supersample each voxel 2x2x2 to estimate its partial volumes.
    supersampled_points = Grid.from_center(
        ATLAS_CENTER, tuple(2 * n for n in ATLAS_GRID.shape), 0.75
    ).get_points()
    voxel_offsets = np.arange(np.prod(ATLAS_GRID.shape)).reshape(ATLAS_GRID.shape) * len(Tissue)
    counts = np.zeros((*ATLAS_GRID.shape, len(Tissue)), np.float32)
    for head, affine, warp in zip(heads, affines, warps, strict=True):
        for corner in np.ndindex(2, 2, 2):
            sample_points = supersampled_points[tuple(slice(offset, None, 2) for offset in corner)]
            displacement = [
                Volume(warp[..., axis], mean.affine).sample_at(sample_points) for axis in range(3)
            ]
            tissue = head.tissues.sample_at(
                apply_affine(affine, sample_points + np.stack(displacement, -1)), "nearest"
            )
            counts.ravel()[voxel_offsets + tissue] += 1
    counts = counts + counts[::-1]
    save_atlas(Volume(counts / counts.sum(-1, keepdims=True), ATLAS_GRID.affine), ATLAS)


if __name__ == "__main__":
    main()
