"""A reference scan of another subject, or a mirrored one, is flagged and stays out of summaries."""

import numpy as np
import pytest
from helpers import get_public_data
from nibabel.affines import apply_affine
from test_group import make_result

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.anatomy.coregistration import PairFit
from gambas_app.anatomy.templates import STARTER
from gambas_app.errors import DataError
from gambas_app.evaluation.group import build_volumes_table, select_included_rows
from gambas_app.imaging.loading import open_image
from gambas_app.imaging.scan import CheckedScan, read_scan
from gambas_app.processing.coregister import check_pair_fit, coregister_reference
from gambas_app.processing.preprocess import preprocess_scan
from gambas_app.processing.training_pair import prepare_training_pair
from gambas_app.simulation.study import simulate_session

SUBJECT = "sub-0066"  # has the darkest white matter of the six, and the largest offset to its T1w


def read_real_scan(subject, name):
    return read_scan(open_image(get_public_data(f"paired_adults/{subject}/{name}.nii.gz")))


@pytest.fixture(scope="module")
def preprocessed():
    return preprocess_scan(read_real_scan(SUBJECT, "64mT_T2w"), STARTER, 480, "linear")


def test_preprocess_scan_registers_real_scan_with_dark_white_matter(preprocessed):
    assert not preprocessed.flags and 1200 < preprocessed.geometry.head.volume_ml < 1500


def test_coregister_reference_matches_published_alignment_of_real_t1w(preprocessed):
    image, geometry, _ = preprocessed
    reference = read_real_scan(SUBJECT, "3T_T1w")
    result = coregister_reference(reference, image, geometry)
    acquired, registered = (
        read_real_scan(SUBJECT, name).volume.affine for name in ("64mT_T2w", "64mT_T2w_registered")
    )
    expected = registered @ np.linalg.inv(acquired) @ geometry.to_scan
    actual = reference.volume.affine @ np.linalg.inv(result.source_grid.affine)
    points = geometry.head.get_brain_points()
    errors_mm = np.linalg.norm(
        apply_affine(actual, points) - apply_affine(expected, points), axis=1
    )
    assert errors_mm.mean() < 1.5 and result.agreement > 0.7 and not result.flags


def test_coregister_reference_flags_real_t1w_of_other_subject(preprocessed):
    result = coregister_reference(read_real_scan("sub-0015", "3T_T1w"), *preprocessed[:2])
    assert result.agreement < 0.45 and "another subject" in result.flags["misaligned"]


def test_coregister_reference_flags_real_t1w_with_reversed_slices(preprocessed):
    reference = read_real_scan(SUBJECT, "3T_T1w").volume
    mirrored = CheckedScan(reference.with_data(reference.data[:, :, ::-1]), {})
    assert list(coregister_reference(mirrored, *preprocessed[:2]).flags) == ["mirrored"]


def test_prepare_training_pair_rejects_other_simulated_newborn(newborn):
    other_subject, _ = simulate_session(load_atlas_label_map(), 0, [], np.random.default_rng(2))
    with pytest.raises(DataError, match="another subject"):
        prepare_training_pair([newborn[1]["axial"]], other_subject, STARTER, 0, "minmax", "linear")


@pytest.mark.parametrize(
    ("direct", "mirrored", "expected"),
    [
        (0.55, 0.3, []),  # a noisy scan
        (0.9, 0.9, []),  # a symmetric image, such as a template
        (0.57, 0.5, ["misaligned"]),  # two similar heads
        (0.2, 0.35, ["misaligned"]),
        (0.4, 0.75, ["mirrored"]),
    ],
)
def test_check_pair_fit_compares_direct_and_mirrored_fit(direct, mirrored, expected):
    assert list(check_pair_fit(PairFit(direct, mirrored))) == expected


@pytest.mark.parametrize(
    ("flag", "enhanced_regions", "has_reference_volumes"),
    [
        ("rotation", ["cortex"], True),
        ("plane-mirrored", ["cortex"], True),
        ("highfield-mirrored", ["cortex"], False),
        ("highfield-misaligned", ["cortex", "left thalamus", "right thalamus"], False),
    ],
)
def test_summaries_exclude_doubtful_volumes(flag, enhanced_regions, has_reference_volumes):
    result = make_result("01", flags={flag: ""})
    for measured in result.methods.values():
        measured.volumes_mm3 = {"cortex": 4e5, "left thalamus": 5e3, "right thalamus": 6e3}
    included = select_included_rows(build_volumes_table([result], {}), "volume_ml")
    assert included.region[included.method == "enhanced"].tolist() == enhanced_regions
    assert (included.method == "highfield").any() == has_reference_volumes
