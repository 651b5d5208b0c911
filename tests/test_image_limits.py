"""Headers with an unusable sform, and files that declare more voxels than can be read."""

import gzip
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from helpers import write_file

from gambas_app.errors import DataError
from gambas_app.imaging.loading import load_volume, open_image
from gambas_app.imaging.scan import read_scan

QFORM = np.array([[0, -3.0, 0, 40], [3, 0, 0, -50], [0, 0, 5, -30], [0, 0, 0, 1]])
DATA = (100 + 50 * np.random.default_rng(0).random((30, 32, 20))).astype(np.float32)
SHEARED = QFORM @ np.array([[1, 0.4, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
# Limit the address space to 100 MiB more than the imports need, then read the scan.
READ_UNDER_MEMORY_LIMIT = """
import resource, sys
from pathlib import Path
from gambas_app.errors import DataError
from gambas_app.imaging.loading import open_image
from gambas_app.imaging.scan import read_scan
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 100 * 2**20,) * 2)
for path in sys.argv[1:]:
    try:
        read_scan(open_image(Path(path)))
    except DataError as error:
        print(error)
"""


def write_scan(directory, sform, qform_code=1):
    header = nibabel.Nifti1Image(DATA, QFORM).header
    header.set_qform(QFORM, qform_code)
    header["srow_x"], header["srow_y"], header["srow_z"] = sform[:3]
    header["vox_offset"] = 352
    return write_file(directory / "scan.nii", header.binaryblock + bytes(4) + DATA.tobytes("F"))


def write_cube(path, axis_length, data_bytes):
    header = nibabel.Nifti1Image(DATA.astype(np.uint8), np.diag([0.3, 0.3, 0.3, 1])).header
    header.set_data_shape((axis_length,) * 3)
    header["vox_offset"] = 352
    return write_file(path, gzip.compress(header.binaryblock + bytes(4 + data_bytes), 1))


@pytest.mark.parametrize("sform", [SHEARED, 0 * QFORM, np.nan * QFORM], ids=["shear", "0", "NaN"])
def test_read_scan_uses_qform_if_sform_is_invalid(tmp_path, sform):
    volume, flags = read_scan(open_image(write_scan(tmp_path, sform)))
    assert np.allclose(volume.affine, QFORM, atol=1e-5) and np.array_equal(volume.data, DATA)
    assert list(flags) == ["invalid-sform"] and "qform was used" in flags["invalid-sform"]


def test_read_scan_flags_sheared_sform_with_other_handedness(tmp_path):
    volume, flags = read_scan(open_image(write_scan(tmp_path, np.diag([-1, 1, 1, 1]) @ SHEARED)))
    assert np.allclose(volume.affine, QFORM, atol=1e-5) and "qform was used" in flags["left-right"]


def test_read_scan_rejects_sheared_sform_without_qform(tmp_path):
    with pytest.raises(DataError, match=r"scan.nii: has non-orthogonal axes \(shear 0.371"):
        read_scan(open_image(write_scan(tmp_path, SHEARED, qform_code=0)))


@pytest.mark.parametrize(
    ("axis_length", "cause"),
    [(1024, "at most 134,217,728"), (800, "at most 134,217,728"), (200, "not a whole NIfTI")],
)
def test_load_volume_rejects_truncated_cube(tmp_path, axis_length, cause):
    with pytest.raises(DataError, match=cause):
        load_volume(write_cube(tmp_path / "scan.nii.gz", axis_length, 1000))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets RLIMIT_AS")
def test_read_scan_reports_insufficient_memory(tmp_path):
    # The 320-cube fails as it is converted to float32, and the 250-cube as it is validated.
    paths = [write_cube(tmp_path / f"{length}.nii.gz", length, length**3) for length in (320, 250)]
    process = subprocess.run(
        [sys.executable, "-c", READ_UNDER_MEMORY_LIMIT, *paths], capture_output=True, text=True
    )
    assert process.returncode == 0 and not process.stderr
    for path, message in zip(paths, process.stdout.splitlines(), strict=True):
        assert message.startswith(str(path)) and "available memory" in message
