"""Inputs for timing benchmarks: seeded weights of the published sizes, and a simulated scan."""

import runpy
from pathlib import Path

import h5py
import numpy as np
import torch

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.imaging.volume import Grid
from gambas_app.simulation.scanner import FIELD_OF_VIEW_MM, Acquisition, simulate_acquisition
from gambas_app.simulation.study import make_head_grid
from gambas_app.simulation.subject import SubjectParameters, render_head

AUTHORS_GRID = Grid.from_center(np.zeros(3), (144, 256, 256))


def write_published_weights(directory):
    """Write seeded GAMBAS and SynthSeg weights to `directory`, under the published file names."""
    seeded = runpy.run_path(str(Path(__file__).parents[1] / "tests/reference/seeded.py"))
    weights = {name: torch.from_numpy(array) for name, array in seeded["checkpoint"]().items()}
    torch.save(weights, directory / "latest_net_G.pth")
    with h5py.File(directory / "synthseg_2.0.h5", "w") as file:
        for name, array in seeded["synthseg_weights"]().items():
            file[name] = array


def simulate_infant_scan(age_months):
    """Return a simulated low-field scan at `age_months`, resampled to `AUTHORS_GRID`."""
    subject = SubjectParameters.draw_typical(np.random.default_rng(0), age_months)
    high_field = render_head(load_atlas_label_map(), subject, make_head_grid(age_months))[0]
    return simulate_acquisition(high_field, Acquisition(), FIELD_OF_VIEW_MM).resample_to(
        AUTHORS_GRID
    )
