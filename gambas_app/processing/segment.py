"""Label a brain, measure its volumes and check their plausibility."""

from typing import NamedTuple

from gambas_app.anatomy import growth
from gambas_app.anatomy.registration import (
    AtlasRegistration,
    check_registration,
    register_to_atlas,
)
from gambas_app.anatomy.templates import STARTER
from gambas_app.bids.results import is_synthseg
from gambas_app.imaging.scan import Flags
from gambas_app.imaging.volume import Volume
from gambas_app.segmentation import plausibility
from gambas_app.segmentation.segment import segment_volume
from gambas_app.segmentation.selection import Segmenter, is_too_young_for_synthseg


class SegmentedImage(NamedTuple):
    """`labels` with FreeSurfer's numbers. `segmenter` is the `seg-` label of what made them."""

    labels: Volume
    segmenter: str
    volumes_mm3: dict[str, float | None]
    flags: Flags
    doubtful_regions: list[str]  # the tissue groups that the `doubtful-volumes` flag names


def segment_image(
    image: Volume,
    segmenter: Segmenter,
    age_months: float | None,
    head: AtlasRegistration | None = None,
    engine: str = "fast",
    device: str = "auto",
) -> SegmentedImage:
    """Label `image` with `segmenter`, and check the volumes against `age_months` or head size.

    `head` is the atlas's registration to `image`; it is computed if it is needed and None.
    """
    flags = {}
    if head is None and segmenter.uses_atlas:
        head = register_to_atlas(image, age_months)
        flags = check_registration(image, head, age_months)
    if head and age_months is None:
        age_months = growth.estimate_age_months(head.volume_ml)
    segmentation = segment_volume(image, segmenter, engine, device, head, age_months)
    volumes_mm3, label = (
        segmentation.get_volumes_mm3(),
        segmenter.label + segmentation.version_suffix,
    )
    flags |= plausibility.check_volume_plausibility(volumes_mm3)
    flags |= check_segmenter_age(label, age_months)

    atlas_months = None
    if age_months is not None:
        atlas_months = (
            head.age_months if head else STARTER.select_for_age(age_months).youngest_months
        )
        flags |= plausibility.check_ventricles(volumes_mm3, atlas_months)
    doubts = plausibility.find_doubts(volumes_mm3, segmentation.confidence, atlas_months)
    if head and head.has_large_ventricles and segmenter.choice == "atlas":
        doubts |= dict.fromkeys(
            plausibility.CHECKED_GROUPS, "the atlas cannot follow large ventricles"
        )
    if doubts:
        flags["doubtful-volumes"] = plausibility.describe_doubts(doubts)
    return SegmentedImage(segmentation.labels, label, volumes_mm3, flags, list(doubts))


def check_segmenter_age(segmenter_label: str | None, age_months: float | None) -> Flags:
    """Flag labels that SynthSeg, as `segmenter_label` tells, made at too low an age."""
    if (
        age_months is None
        or not is_synthseg(segmenter_label)
        or not is_too_young_for_synthseg(age_months)
    ):
        return {}
    return {
        "too-young": "SynthSeg is unreliable at 3 months or less. Use the labels of --segmenter unet."
    }
