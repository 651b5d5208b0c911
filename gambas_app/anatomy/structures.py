"""The segmented structures with their FreeSurfer labels, and their grouping into regions."""

_MIDLINE_STRUCTURES = {14: "3rd ventricle", 15: "4th ventricle", 16: "brain-stem", 24: "csf"}
_BILATERAL_STRUCTURES = {
    (2, 41): "cerebral white matter",
    (3, 42): "cerebral cortex",
    (4, 43): "lateral ventricle",
    (5, 44): "inferior lateral ventricle",
    (7, 46): "cerebellum white matter",
    (8, 47): "cerebellum cortex",
    (10, 49): "thalamus",
    (11, 50): "caudate",
    (12, 51): "putamen",
    (13, 52): "pallidum",
    (17, 53): "hippocampus",
    (18, 54): "amygdala",
    (26, 58): "accumbens area",
    (28, 60): "ventral DC",
}

# In ascending order of label, with the names of SynthSeg's CSV.
STRUCTURES = dict(
    sorted(
        [
            *_MIDLINE_STRUCTURES.items(),
            *((left, f"left {name}") for (left, _), name in _BILATERAL_STRUCTURES.items()),
            *((right, f"right {name}") for (_, right), name in _BILATERAL_STRUCTURES.items()),
        ]
    )
)
CONTRALATERAL_LABELS = {
    label: contralateral
    for pair in _BILATERAL_STRUCTURES
    for label, contralateral in (pair, pair[::-1])
}

OTHER_CSF_LABEL = 24  # the CSF outside the brain. SynthSeg 1.0 does not have this label
TOTAL_INTRACRANIAL = "total intracranial"
PAPER_TISSUES = ("cortex", "subcortical grey", "white matter", "all CSF")
TISSUE_GROUPS = {
    "cortex": (3, 42),
    "subcortical grey": (10, 11, 12, 13, 17, 18, 26, 28, 49, 50, 51, 52, 53, 54, 58, 60),
    "white matter": (2, 41),
    "all CSF": (4, 5, 14, 15, 24, 43, 44),
    "ventricles": (4, 5, 14, 15, 43, 44),
    "other CSF": (24,),
    "cerebellum": (7, 8, 46, 47),
    "brainstem": (16,),
}
REGIONS = {**TISSUE_GROUPS, **{name: (label,) for label, name in STRUCTURES.items()}}
# Sums of tissue groups, which the group level adds. Neither includes any CSF.
_SUPRATENTORIAL = ("cortex", "white matter", "subcortical grey")
TISSUE_TOTALS = {
    "total brain": (*_SUPRATENTORIAL, "cerebellum", "brainstem"),
    "supratentorial tissue": _SUPRATENTORIAL,
}
