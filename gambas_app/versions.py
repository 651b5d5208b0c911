"""The kinds of processing step, and the version of each one's algorithm."""

from enum import StrEnum


class StepKind(StrEnum):
    """The values name the step records in output directories, so they never change."""

    PREPROCESS = "register"
    ENHANCE = "enhance"
    COREGISTER = "align"
    SEGMENT = "segment"
    SCORE = "score"
    RESAMPLE = "orig"
    SUMMARIZE = "summarise"
    TRAINING_PAIR = "pair"
    TEMPLATE = "template"


# Increment a version when the same inputs and models give another output.
# tests/test_step_versions.py fails if an output changes while its version does not.
PARTICIPANT_VERSIONS = {
    StepKind.PREPROCESS: 3,
    StepKind.ENHANCE: 4,
    StepKind.COREGISTER: 3,
    StepKind.SEGMENT: 4,
    StepKind.SCORE: 2,
    StepKind.RESAMPLE: 2,
}
OTHER_VERSIONS = {StepKind.SUMMARIZE: 2, StepKind.TRAINING_PAIR: 2, StepKind.TEMPLATE: 3}


def get_step_version(kind: StepKind) -> int:
    """Return the current version of the algorithm behind `kind`."""
    return (PARTICIPANT_VERSIONS | OTHER_VERSIONS)[kind]


def get_method_version() -> int:
    """Return settings.json's `method_version`, which rises with any of `PARTICIPANT_VERSIONS`."""
    return 1 + sum(version - 1 for version in PARTICIPANT_VERSIONS.values())
