"""Thresholds behind the quality control flags. Each comment starts with the flag's code.

This module has no imports, so that a process can read it without loading ANTs or PyTorch.
"""

# poor-fit: correlation of local structure with the atlas. Valid T2w scans of a head score about
# 0.5 to 0.8, and a phantom 0.3.
MIN_TEMPLATE_FIT = 0.4

# plane-left-out: the same correlation between a scan in another plane and the primary scan.
MIN_PLANE_AGREEMENT = 0.75

# <method>-misaligned, mirrored: limits of `PairFit`, measured with benchmarks/pair_fit.py. Two
# people fit about as well mirrored as not, so a fit that is not conclusive must also exceed the
# mirrored fit by the margin. A mirrored fit that exceeds the direct one by the margin is flagged.
MIN_PAIR_FIT = 0.5
CONCLUSIVE_PAIR_FIT = 0.7
MIN_MIRROR_MARGIN = 0.12

# rotation: angle between the head and the scanner's axes. Exchanging two array axes adds 90 degrees
# to the subject's own rotation, which may be 20 degrees in the opposite direction.
MAX_HEAD_ROTATION_DEGREES = 70

# partial-head: fraction of the brain voxels that the scan covers. A voxel counts as brain above
# the intracranial probability, and as covered above the fraction of the scan's robust maximum.
MIN_BRAIN_COVERAGE = 0.93
MIN_COVERAGE_BRAIN_PROBABILITY = 0.9
MIN_COVERAGE_INTENSITY_FRACTION = 0.04

# head-size: intracranial volume divided by the typical volume for the age.
MIN_HEAD_SIZE_RATIO = 0.6
MAX_HEAD_SIZE_RATIO = 1.5

# motion, plane-left-out: limits of `ScanQuality`, calibrated with benchmarks/trust.py.
MAX_GHOSTING = 0.1
MIN_SHARPNESS = 0.7
# The long walls of large ventricles lower the kurtosis in `sharpness`.
MIN_SHARPNESS_WITH_LARGE_VENTRICLES = 0.4

# inconsistent: limit of `Consistency.mismatch`, calibrated with benchmarks/trust.py.
MAX_MISMATCH = 0.11

# spikes: a voxel's distance from the 1st percentile of the scan is a spike if it exceeds both a
# multiple of the range from the 1st to the 99.5th percentile (upwards or downwards), and a
# multiple of the same distance for the median of its 3x3x3 neighbourhood.
MIN_POSITIVE_SPIKE_RANGE_RATIO = 2.5
MIN_NEGATIVE_SPIKE_RANGE_RATIO = 1.0
MIN_SPIKE_NEIGHBORHOOD_RATIO = 3.0

# non-finite, spikes: one such voxel sets the flag. Above this fraction, the scan is rejected.
MAX_INVALID_VOXEL_FRACTION = 1e-3
