"""Test environment and session-scoped fixtures."""

import os
import shutil
import tempfile

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["GAMBAS_HOME"] = tempfile.mkdtemp(prefix="gambas-test-home-")
os.environ.pop("FREESURFER_HOME", None)

import numpy as np
import pytest
import torch
from helpers import save_identity_model
from hypothesis import settings
from reference import seeded

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.simulation.study import simulate_session

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
# MONAI 1.6 decorates two classes that we never use with this, which PyTorch 2.16 lacks.
vars(torch.jit).setdefault("interface", lambda cls: cls)


def pytest_unconfigure():
    shutil.rmtree(os.environ["GAMBAS_HOME"], ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def newborn():
    """A simulated high-field scan, and low-field scans by plane. A newborn's small grid is fast."""
    planes = ("axial", "coronal", "sagittal")
    return simulate_session(load_atlas_label_map(), 0, planes, np.random.default_rng(1))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The path of a model file whose network is the identity."""
    return save_identity_model(tmp_path_factory.mktemp("model") / "tiny.safetensors")


@pytest.fixture(scope="session")
def authors_weights(tmp_path_factory):
    """The path of a checkpoint with the published GAMBAS layout and seeded random weights."""
    path = tmp_path_factory.mktemp("authors") / "latest_net_G.pth"
    torch.save({name: torch.from_numpy(array) for name, array in seeded.checkpoint().items()}, path)
    return path


@pytest.fixture(scope="session")
def synthseg_weights(tmp_path_factory):
    """The path of an HDF5 file with the SynthSeg 2.0 layout and seeded random weights."""
    import h5py

    path = tmp_path_factory.mktemp("synthseg") / "synthseg_2.0.h5"
    with h5py.File(path, "w") as file:
        for name, array in seeded.synthseg_weights().items():
            file[name] = array
    return path


@pytest.fixture
def fake_steps(monkeypatch):
    """Instant steps in place of registration, enhancement and segmentation."""
    from fake_steps import FakeSteps

    return FakeSteps(monkeypatch)


@pytest.fixture
def page():
    """A page in Chromium. A script error, a dialog or a request beyond files fails the test."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda error: errors.append(error))
        page.on(
            "requestfailed",  # leaving a page aborts the loading of its images
            lambda request: request.failure == "net::ERR_ABORTED" or errors.append(request),
        )
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:")) or errors.append(request),
        )
        yield page
    assert not errors
