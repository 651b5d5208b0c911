"""Reading, validating and writing images, including the variants that converters produce."""

import gzip
import time

import nibabel
import numpy as np
import pytest
from helpers import write_file
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from gambas_app.cli import tools
from gambas_app.errors import DataError, WriteError
from gambas_app.files import write_atomically
from gambas_app.imaging.loading import (
    load_volume,
    make_nifti_image,
    make_quantized_image,
    open_image,
    read_volume,
    save_image,
)
from gambas_app.imaging.scan import read_scan
from gambas_app.imaging.volume import Grid, Volume, make_centered_transform

AFFINE = np.diag([3.0, 3.0, 5.0, 1.0])
DATA = (100 + 50 * np.random.default_rng(0).random((30, 32, 20))).round().astype(np.float32)
DATA[:6] = 3
AXIS_ORDERS = (
    st.permutations(["RL", "AP", "SI"])
    .flatmap(lambda axes: st.tuples(*map(st.sampled_from, axes)))
    .map("".join)
)


def make_image(data=DATA, affine=AFFINE):
    return nibabel.Nifti1Image(data, affine)


@given(AXIS_ORDERS, st.tuples(*[st.floats(0.8, 4)] * 3), st.integers(0, 999))
def test_resampling_is_invariant_to_orientation_and_spacing(axis_order, spacing, seed):
    def compute_intensity(points):  # linear, so that interpolation is exact; and with no symmetry
        return (points - 500) @ np.array([1, 0.3, -0.7], np.float32)

    center = np.full(3, 500.0)
    shape = tuple(int(50 / mm) for mm in spacing)
    axis_aligned = Grid.from_center(center, shape, np.array(spacing))
    grid = axis_aligned.apply_transform(
        make_centered_transform(center, Rotation.random(rng=seed).as_matrix())
    )
    stored = read_volume(
        make_nifti_image(
            Volume(compute_intensity(grid.get_points()), grid.affine).reorient(axis_order)
        )
    )
    target = Grid.from_center(center, (9, 9, 9), 2.0)
    assert np.allclose(
        stored.reorient().resample_to(target).data,
        compute_intensity(target.get_points()),
        atol=0.01,
    )


def test_read_scan_normalizes_dtype_scaling_units_and_singleton_axis(tmp_path):
    scaled = make_image((2 * DATA - 10).astype(np.int16))
    scaled.header.set_slope_inter(0.5, 5)
    meters = make_image(affine=np.diag([0.003, 0.003, 0.005, 1]))
    meters.header.set_xyzt_units("meter")
    for image in (
        scaled,
        meters,
        make_image(DATA[..., None].astype(np.uint8)),
        make_image(DATA.astype(np.complex64) * 1j),
        nibabel.Nifti2Image(DATA, AFFINE),
    ):
        nibabel.save(image, tmp_path / "scan.nii.gz")
        volume, flags = read_scan(open_image(tmp_path / "scan.nii.gz"))
        assert (
            np.array_equal(volume.data, DATA) and np.allclose(volume.affine, AFFINE) and not flags
        )


def test_read_volume_orthogonalizes_rounded_sform():
    exact = (
        make_centered_transform(np.zeros(3), Rotation.from_rotvec([0.2, 0.3, 0.1]).as_matrix())
        @ AFFINE
    )
    volume = read_volume(make_image(affine=exact.round(2)))
    direction = volume.affine[:3, :3] / volume.grid.spacing
    assert np.allclose(direction @ direction.T, np.eye(3), atol=1e-6)
    assert np.allclose(volume.affine, exact, atol=0.01)


@pytest.mark.parametrize("scale", [0, 1e-6, 1, -1e7])
@pytest.mark.parametrize(("hot_voxel", "max_error"), [(150, 150 / 1024), (3e4, 3e4 / 65534)])
def test_quantized_image_keeps_zeros_units_and_extremes(tmp_path, scale, hot_voxel, max_error):
    data = np.random.default_rng(0).uniform(1, 150, DATA.shape).astype(np.float32)
    data[:6], data[9, 9, 9] = 0, hot_voxel
    save_image(make_quantized_image(Volume(scale * data, AFFINE)), tmp_path / "image.nii.gz")
    assert open_image(tmp_path / "image.nii.gz").get_data_dtype() == np.int16
    actual = load_volume(tmp_path / "image.nii.gz").data
    assert not actual[:6].any()
    assert np.abs(actual - scale * data).max() <= 1.01 * abs(scale) * max_error


def test_read_scan_prefers_sform_to_mirrored_qform():
    image = make_image()
    image.set_qform(np.diag([-3.0, 3, 5, 1]), 1, update_affine=False)
    volume, flags = read_scan(image)
    assert volume.grid.axis_order == "RAS" and list(flags) == ["left-right"]


@pytest.mark.parametrize(
    ("value", "flag"),
    [(np.nan, "non-finite"), (np.inf, "non-finite"), (1e9, "spikes"), (-5e3, "spikes")],
)
def test_read_scan_replaces_few_invalid_voxels_and_rejects_many(value, flag):
    data = DATA.copy()
    data[10, 10, 10] = data[29, 0, 5] = value
    volume, flags = read_scan(make_image(data))
    assert list(flags) == [flag] and (volume.data != DATA).sum() <= 2
    assert volume.data.max() <= 150 and volume.data.min() >= 0
    data[8::3, ::8, ::10] = value
    with pytest.raises(DataError, match="too many"):
        read_scan(make_image(data))


def make_unoriented_bytes():
    image = make_image()
    image.set_sform(None, 0)
    image.set_qform(None, 0)
    return image.to_bytes()


def make_header_bytes(size):
    header = make_image().header
    header.set_data_shape((size, 32, 20))
    return header.binaryblock + bytes(4)


def make_corrupted_gzip():
    compressed = bytearray(gzip.compress(make_image().to_bytes(), 0))
    compressed[5000] ^= 1
    return bytes(compressed)


INVALID_FILES = {
    "no orientation": lambda: gzip.compress(make_unoriented_bytes()),
    "not the size of a head": lambda: gzip.compress(
        make_image(affine=np.diag([0.1, 0.1, 0.5, 1])).to_bytes()
    ),
    "several volumes": lambda: gzip.compress(make_image(np.stack([DATA, DATA], -1)).to_bytes()),
    "single slice": lambda: gzip.compress(make_image(DATA[..., 0]).to_bytes()),
    "is empty": lambda: gzip.compress(make_image(0 * DATA).to_bytes()),
    "at most 1024": lambda: gzip.compress(make_header_bytes(30000)),
    "ended before": lambda: gzip.compress(make_image().to_bytes())[:9000],
    "CRC": make_corrupted_gzip,
    "not a whole NIfTI": lambda: b"",
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_cli_rejects_invalid_file_without_output(tmp_path, capsys, cause):
    path = write_file(tmp_path / "scan.nii.gz", INVALID_FILES[cause]())
    for command in ("enhance", "segment"):
        assert tools.main([command, str(path), str(tmp_path / f"{command}.nii.gz")]) == 65
        message = capsys.readouterr().err
        assert str(path) in message and cause in message
    assert list(tmp_path.iterdir()) == [path]


def test_load_volume_reports_broken_symlink(tmp_path):
    (tmp_path / "scan.nii.gz").symlink_to("gone")
    with pytest.raises(DataError, match="broken symbolic link"):
        load_volume(tmp_path / "scan.nii.gz")


@pytest.mark.parametrize("name", ["scan.nii.gz", "scan.nii"])
def test_save_image_writes_identical_bytes_every_time(tmp_path, monkeypatch, name):
    image, paths = make_image(), [tmp_path / name, tmp_path / f"other-{name}"]
    for timestamp, path in zip((1e9, 2e9), paths, strict=True):
        monkeypatch.setattr(time, "time", lambda timestamp=timestamp: timestamp)
        save_image(image, path)
        assert image.get_filename() == str(path)
    content = paths[0].read_bytes()
    assert content == paths[1].read_bytes()
    assert (gzip.decompress(content) if name.endswith(".gz") else content) == image.to_bytes()
    assert np.array_equal(load_volume(paths[0]).data, DATA)
    assert set(tmp_path.iterdir()) == set(paths)


def test_write_atomically_keeps_old_file_when_disk_is_full(tmp_path):
    path = write_file(tmp_path / "file", "old")
    with pytest.raises(WriteError, match="No space left"), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise OSError(28, "No space left on device")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]
