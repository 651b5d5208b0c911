"""Dispatch to the selected segmenter."""

import torch

from gambas_app.anatomy.registration import AtlasRegistration
from gambas_app.errors import DataError
from gambas_app.imaging.volume import Volume
from gambas_app.segmentation.atlas import segment_with_atlas
from gambas_app.segmentation.freesurfer import run_mri_synthseg
from gambas_app.segmentation.result import Segmentation
from gambas_app.segmentation.selection import Segmenter
from gambas_app.segmentation.synthseg import SynthSegSegmenter
from gambas_app.segmentation.unet import UnetSegmenter

MIN_BRAIN_VOLUME_ML = 50  # a smaller labelled volume is a segmentation failure


def segment_volume(
    image: Volume,
    segmenter: Segmenter,
    engine: str = "fast",
    device: str = "auto",
    registration: AtlasRegistration | None = None,
    age_months: float | None = None,
) -> Segmentation:
    """Segment `image` with `segmenter`, or raise `DataError` if no brain is labelled.

    `registration` is required if `segmenter.uses_atlas`, and lets SynthSeg skip what is far from
    the brain. `unet` also requires `age_months`. `engine` and `device` apply to networks.
    """
    assert segmenter.path is not None
    if segmenter.choice == "unet":
        assert registration is not None and age_months is not None
        network = UnetSegmenter.load(segmenter.path, engine, device)
        result = network.segment(image, registration, age_months)
    elif segmenter.choice == "atlas":
        assert registration is not None
        result = segment_with_atlas(image, registration)
    elif segmenter.choice == "freesurfer":
        threads, cpu = torch.get_num_threads(), device == "cpu"
        result = run_mri_synthseg(
            segmenter.path, image, fast=segmenter.fast, threads=threads, cpu=cpu
        )
    else:
        brain_points = None
        if registration and registration.is_confident:
            brain_points = registration.get_brain_points()
        result = load_segmenter(segmenter, engine, device).segment(image, brain_points)
    brain_mm3 = (result.labels.data > 0).sum() * result.labels.grid.voxel_mm3
    if brain_mm3 < 1000 * MIN_BRAIN_VOLUME_ML:
        raise DataError(
            f"{segmenter.choice} found no brain: it labelled {brain_mm3 / 1000:.1f} ml, expected at "
            f"least {MIN_BRAIN_VOLUME_ML} ml. Inspect the scan, or try another --segmenter."
        )
    return result


def load_segmenter(segmenter: Segmenter, engine: str, device: str) -> SynthSegSegmenter:
    """Load the SynthSeg variant selected by `segmenter` onto `device`, using `engine`."""
    assert segmenter.path is not None
    robust = segmenter.choice == "synthseg-robust"
    return SynthSegSegmenter.load(
        segmenter.path, robust=robust, fast=segmenter.fast, engine=engine, device=device
    )
