"""The memory that steps reserve, and their rough cost in time for the progress bar."""

from gambas_app.anatomy.growth import ADULT_MONTHS, get_relative_size
from gambas_app.derivatives.jobs import ScanJob
from gambas_app.networks.model_info import ModelInfo
from gambas_app.versions import StepKind

# Seconds of one core for an adult, on the machine of docs/performance.md.
_NARROW_CUBE_SECONDS, _WIDE_CUBE_SECONDS = 3, 13  # for one pass over a 128-cube
_CUBE_COUNTS = {"auto": 8, "reference": 45}
_HEAD_VOLUME_IN_CUBES = 4  # for a model that takes patches of any size
_SEGMENT_SECONDS = {"unet": 10, "atlas": 25, "freesurfer": 180}
_SYNTHSEG_SECONDS = 45
_MAX_NARROW_WIDTH = 32


def get_enhance_memory_gb(info: ModelInfo) -> float:
    """Return the memory to reserve for enhancing with the model that `info` describes."""
    return 1.8 if info.architecture.width <= _MAX_NARROW_WIDTH else 3.8


def get_segment_memory_gb(segmenter: str) -> float:
    """Return the memory to reserve for the segmenter named `segmenter`."""
    return {"auto": 1.5, "unet": 1.5, "atlas": 2.5}.get(segmenter, 4.5)


def estimate_core_seconds(job: ScanJob, step_name: str) -> float:
    """Return roughly how long one core takes for the step of `job` that is called `step_name`."""
    kind, _, label = step_name.partition("-")
    segmenter = job.segmenters.get(label, job.methods.segmenter)
    age, info = job.inputs.age_months, job.methods.model.info
    relative_volume = get_relative_size(ADULT_MONTHS if age is None else age) ** 3
    is_narrow = info.architecture.width <= _MAX_NARROW_WIDTH
    cube_count = _CUBE_COUNTS[job.methods.settings.tiling]
    if job.methods.settings.tiling == "auto" and info.architecture.norm == "none":
        cube_count = _HEAD_VOLUME_IN_CUBES
    pass_count = len(info.get_flip_axes()) * cube_count
    pass_seconds = _NARROW_CUBE_SECONDS if is_narrow else _WIDE_CUBE_SECONDS
    return {
        StepKind.PREPROCESS: 8 * len(job.inputs.sources),
        StepKind.ENHANCE: 3 + pass_seconds * pass_count * max(relative_volume, 0.6),
        StepKind.COREGISTER: 8,
        StepKind.SEGMENT: _SEGMENT_SECONDS.get(segmenter.choice, _SYNTHSEG_SECONDS),
        StepKind.SCORE: 8 * relative_volume,
        StepKind.RESAMPLE: 4,
        StepKind.SUMMARIZE: 4,
    }[StepKind(kind)]
