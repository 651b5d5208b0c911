"""A step's output may change only together with its version, so that results never mix."""

import json

import numpy as np
import pytest
from step_outputs import RECORDED_OUTPUTS, VERSIONED_KINDS, StepRunner

from gambas_app.versions import get_step_version

# Relative RMS differences. Registration amplifies the rounding that differs between instruction
# sets, to 0.0024 between SSE4 and AVX2.
TOLERANCE, REGISTRATION_TOLERANCE = 1e-4, 1e-2


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return StepRunner(tmp_path_factory.mktemp("steps"))


@pytest.mark.parametrize("kind", VERSIONED_KINDS)
def test_step_output_changes_only_with_version(runner, kind):
    recorded = json.loads(RECORDED_OUTPUTS.read_text())[kind]
    assert recorded["version"] == get_step_version(kind), "Run `python tests/step_outputs.py`."
    actual = runner.run_step(kind)
    assert actual.keys() == recorded["values"].keys()
    for name, expected in recorded["values"].items():
        difference = np.linalg.norm(np.subtract(actual[name], expected)) / np.linalg.norm(expected)
        tolerance = REGISTRATION_TOLERANCE if name.startswith("registered") else TOLERANCE
        assert difference < tolerance, (
            f"The output '{name}' of the step '{kind}' has changed. Increment its version in "
            "gambas_app/versions.py, and run `python tests/step_outputs.py`."
        )
