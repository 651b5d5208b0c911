"""The SynthSeg, FreeSurfer and atlas segmenters, their selection, and the plausibility check."""

import json
import sys

import h5py
import nibabel
import numpy as np
import pytest
import torch
from helpers import REFERENCE, get_public_data, run_program, write_file
from reference import seeded

import gambas_app
from gambas_app.anatomy.registration import register_to_atlas
from gambas_app.anatomy.structures import STRUCTURES, TISSUE_GROUPS, TOTAL_INTRACRANIAL
from gambas_app.cli import tools
from gambas_app.errors import DataError
from gambas_app.evaluation.label_metrics import compute_dice
from gambas_app.imaging.loading import load_volume, make_nifti_image, save_volume
from gambas_app.imaging.volume import Volume
from gambas_app.networks.fast.unet import accelerate_unets
from gambas_app.networks.synthseg import ROBUST, STANDARD, SynthSeg, UNet, UNetLayout, load_synthseg
from gambas_app.segmentation.atlas import fit_tissues, warp_atlas
from gambas_app.segmentation.mixture import CLASSES
from gambas_app.segmentation.plausibility import (
    MAX_HEMISPHERE_ASYMMETRY,
    PLAUSIBLE_TISSUE_FRACTION_RANGES,
    check_volume_plausibility,
)
from gambas_app.segmentation.result import Segmentation
from gambas_app.segmentation.selection import (
    find_synthseg,
    is_too_young_for_synthseg,
    resolve_segmenter,
)
from gambas_app.segmentation.synthseg import SynthSegSegmenter, resample_to_1mm

EXPECTED = np.load(REFERENCE / "synthseg_expected.npz")
NARROW_LAYOUTS = (UNetLayout("unet", 1, 33, width=2),)


@pytest.mark.parametrize(
    ("mode", "engine", "device"),
    [
        ("full", "fast", "cpu"),
        ("fast", "plain", "cpu"),
        pytest.param("full", "fast", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_synthseg_matches_authors_implementation(
    synthseg_weights, mode, engine, device, monkeypatch
):
    segmenter, recorded_posteriors = (
        SynthSegSegmenter.load(synthseg_weights, fast=mode == "fast", engine=engine, device=device),
        [],
    )
    compute_posteriors = segmenter.compute_posteriors
    monkeypatch.setattr(
        segmenter,
        "compute_posteriors",
        lambda *args: (
            recorded_posteriors.append(compute_posteriors(*args)) or recorded_posteriors[0]
        ),
    )
    image = Volume(*seeded.synthseg_input())
    result = segmenter.segment(image)
    assert np.allclose(
        result.labels.affine,
        EXPECTED[f"{mode}_affine"] if f"{mode}_affine" in EXPECTED else EXPECTED["affine"],
    )
    assert (result.labels.data == EXPECTED[f"{mode}_labels"]).mean() >= 0.999
    ras_image = resample_to_1mm(image).reorient()
    posteriors = (
        ras_image.with_data(np.moveaxis(recorded_posteriors[0], 0, -1))
        .reorient(image.grid.axis_order)
        .data
    )
    assert np.abs(posteriors[::5, ::5, ::5] - EXPECTED[f"{mode}_posteriors"]).max() < 1e-3
    volumes, expected = result.get_volumes_mm3(), EXPECTED[f"{mode}_volumes"]
    assert (
        np.abs(
            [volumes[name] for name in (TOTAL_INTRACRANIAL, *STRUCTURES.values())] - expected
        ).max()
        < 1e-3 * expected[0]
    )


@pytest.mark.parametrize("transform_network", [lambda network: network, accelerate_unets])
def test_load_synthseg_reproduces_keras_output(transform_network):
    keras = np.load(REFERENCE / "keras_unet.npz")
    network = transform_network(load_synthseg(REFERENCE / "keras_unet.h5", NARROW_LAYOUTS))
    output = network(torch.from_numpy(keras["input"]).float()[None, None])[0].movedim(0, -1)
    assert np.abs(output[::3, ::3, ::3].numpy() - keras["output"]).max() < 1e-4


def test_robust_cascade_loads_from_nested_groups_and_matches_fast_engine(tmp_path):
    torch.manual_seed(0)
    layouts = tuple(
        UNetLayout(
            layout.prefix,
            layout.in_channels,
            layout.out_channels,
            2,
            layout.kernel_size,
            layout.finest_skip,
        )
        for layout in ROBUST
    )
    networks = [UNet(layout).eval().requires_grad_(False) for layout in layouts]
    keras_names = {
        "weight": "gamma",
        "bias": "beta",
        "running_mean": "moving_mean",
        "running_var": "moving_variance",
    }
    with h5py.File(tmp_path / "robust.h5", "w") as file:
        for network in networks:
            for module, layer in network.list_keras_layers():
                for name, tensor in network.get_submodule(module).state_dict().items():
                    keras_name = (
                        keras_names.get(name) if "bn" in layer else name.replace("weight", "kernel")
                    )
                    array = tensor.permute(2, 3, 4, 1, 0) if tensor.ndim == 5 else tensor
                    prefixed = f"{network.layout.prefix}_{layer}"
                    file[f"model_weights/{prefixed}/{prefixed}_1/{keras_name}:0"] = array.numpy()
    image, loaded = torch.rand(1, 1, 32, 16, 32), load_synthseg(tmp_path / "robust.h5", layouts)
    assert torch.equal(loaded(image), SynthSeg(networks)(image))
    labels = torch.rand(1, 5, 32, 16, 32)
    torch.testing.assert_close(accelerate_unets(loaded).networks[1](labels), networks[1](labels))
    assert [step[0].conv.in_channels for step in UNet(ROBUST[1]).up] == [384, 192, 64, 32]


def test_load_synthseg_rejects_invalid_files(synthseg_weights, tmp_path):
    with pytest.raises(DataError, match=r"unet_likelihood|posterior"):
        load_synthseg(synthseg_weights, ROBUST)
    with pytest.raises(DataError, match="truncated or invalid"):
        load_synthseg(
            write_file(tmp_path / "truncated.h5", synthseg_weights.read_bytes()[:9999]), STANDARD
        )


def test_synthseg_is_found_in_freesurfer_and_suits_four_months(tmp_path, monkeypatch):
    assert find_synthseg() is None
    path = write_file(tmp_path / "models/synthseg_2.0.h5", "")  # selection does not read the file
    monkeypatch.setenv("FREESURFER_HOME", str(tmp_path))
    assert find_synthseg().path == resolve_segmenter("synthseg").path == path
    assert resolve_segmenter("auto").choice == "unet"
    assert list(map(is_too_young_for_synthseg, (-1, 3, 3.9, 4))) == [True, True, True, False]


MOCK_MRI_SYNTHSEG = f"""#!{sys.executable}
import sys, nibabel, numpy
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
image = nibabel.load(options["--i"])
nibabel.save(nibabel.Nifti1Image(numpy.full(image.shape, LABEL, "int32"), image.affine), options["--o"])
names = {list(STRUCTURES.values())}
open(options["--vol"], "w").write(",".join(["subject", *names]) + "\\nin" + ",1000.5" * len(names))
"""


@pytest.mark.filterwarnings("ignore::gambas_app.FlagWarning")
def test_freesurfer_backend_returns_volumes_and_rejects_empty_labels(
    newborn, tmp_path, monkeypatch
):
    monkeypatch.setenv("FREESURFER_HOME", str(tmp_path))
    program, image = (
        write_file(tmp_path / "bin/mri_synthseg", MOCK_MRI_SYNTHSEG.replace("LABEL", "2")),
        make_nifti_image(newborn[0]),
    )
    program.chmod(0o755)
    assert gambas_app.segment(image, segmenter="freesurfer").extra["volumes_mm3"]["cortex"] == 2001
    write_file(program, MOCK_MRI_SYNTHSEG.replace("LABEL", "0"))
    with pytest.raises(DataError, match="found no brain"):
        gambas_app.segment(image, segmenter="freesurfer")


def test_atlas_segmenter_exceeds_prior_dice_on_real_newborn():
    reference = load_volume(get_public_data("templates/dhcp_tissue.nii.gz"))
    image = load_volume(get_public_data("templates/dhcp_T2w.nii.gz"))
    warped = warp_atlas(image, register_to_atlas(image, 0))
    mean_dice = []
    for fractions in (fit_tissues(warped), warped.sample_priors(CLASSES)):
        prediction = (
            warped.build_segmentation(fractions).labels.resample_to(reference.grid, "nearest").data
        )
        tissues = enumerate(("cortex", "subcortical grey", "white matter"), 1)
        mean_dice.append(
            np.mean(
                [
                    compute_dice(np.isin(prediction, TISSUE_GROUPS[name]), reference.data == label)
                    for label, name in tissues
                ]
            )
        )
    assert mean_dice[0] >= 0.8 > mean_dice[1]


def make_volumes_mm3(cortex_fraction=0.35, white_matter_fraction=0.3, asymmetry=0.0):
    """Return the volumes of a 1000 ml brain whose right hemisphere is smaller by `asymmetry`."""
    left_fraction = 1 / (2 - asymmetry)
    fractions = {
        2: white_matter_fraction * left_fraction,
        3: cortex_fraction * left_fraction,
        24: 1 - cortex_fraction - white_matter_fraction,
        41: white_matter_fraction * (1 - left_fraction),
        42: cortex_fraction * (1 - left_fraction),
    }
    structure_mm3 = {label: 1e6 * fraction for label, fraction in fractions.items()}
    return Segmentation(None, structure_mm3).get_volumes_mm3()


@pytest.mark.parametrize(
    ("parameter", "threshold", "outward_step", "expected_message"),
    [
        ("cortex_fraction", PLAUSIBLE_TISSUE_FRACTION_RANGES["cortex"][0], -0.01, "cortex is"),
        ("cortex_fraction", PLAUSIBLE_TISSUE_FRACTION_RANGES["cortex"][1], 0.01, "cortex is"),
        (
            "white_matter_fraction",
            PLAUSIBLE_TISSUE_FRACTION_RANGES["white matter"][0],
            -0.01,
            "white matter is",
        ),
        (
            "white_matter_fraction",
            PLAUSIBLE_TISSUE_FRACTION_RANGES["white matter"][1],
            0.01,
            "white matter is",
        ),
        ("asymmetry", MAX_HEMISPHERE_ASYMMETRY, 0.01, "hemisphere volumes differ"),
    ],
)
def test_volume_plausibility_flags_only_values_beyond_threshold(
    parameter, threshold, outward_step, expected_message
):
    within_range = make_volumes_mm3(**{parameter: threshold - outward_step})
    out_of_range = make_volumes_mm3(**{parameter: threshold + outward_step})
    assert check_volume_plausibility(within_range) == {}
    assert expected_message in check_volume_plausibility(out_of_range)["odd-volumes"]


def test_segment_and_score_commands_output_labels_volumes_and_metrics(newborn, tmp_path, capsys):
    save_volume(newborn[0].reorient("LPI"), tmp_path / "scan.nii.gz")
    process = run_program(
        "gambas-tools",
        "segment",
        tmp_path / "scan.nii.gz",
        tmp_path / "labels.nii.gz",
        "--volumes",
        tmp_path / "v.tsv",
    )
    assert process.returncode == 0 and "flagged" not in process.stderr, process.stderr
    labels = load_volume(tmp_path / "labels.nii.gz")
    assert nibabel.load(tmp_path / "labels.nii.gz").shape == newborn[0].grid.shape
    left, right = (labels.grid.to_world(np.argwhere(labels.data == n)).mean(0)[0] for n in (2, 41))
    assert left < -10 < 10 < right
    assert "left thalamus\t" in (tmp_path / "v.tsv").read_text()
    labels_path = str(tmp_path / "labels.nii.gz")
    assert tools.main(["score", labels_path, labels_path]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["labels"]["cortex"] == {"dice": 1, "surface_distance_mm": 0, "hausdorff95_mm": 0}
