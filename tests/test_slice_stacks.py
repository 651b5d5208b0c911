"""The participant report's stacks of slices, and its table of checks."""

import io

import numpy as np
import pytest
from generated_results import make_volume_result
from PIL import Image

from gambas_app.evaluation.quality_checks import list_quality_checks
from gambas_app.imaging.volume import Volume
from gambas_app.reports import stacks
from gambas_app.reports.slices import TISSUE_COLORS


def read_tiles(figures, kind, plane):
    (stack,) = (s for s in stacks.list_stacks(list(figures)) if (s.kind, s.plane) == (kind, plane))
    sheet = np.array(Image.open(io.BytesIO(figures[stack.name])).convert("RGBA"))
    rows = np.split(sheet, -(-stack.slice_count // stacks.COLUMN_COUNT))
    tiles = [tile for row in rows for tile in np.split(row, stacks.COLUMN_COUNT, 1)]
    return np.array(tiles[: stack.slice_count])


@pytest.mark.parametrize("axis_order", ["RAS", "LPS", "SLA"])
def test_every_acquired_slice_is_shown_with_left_on_left(axis_order):
    data = np.zeros((32, 24, 11), np.float32)
    data[:16, 12:, 9] = 1  # left and anterior, in the last slice but one
    data[-1, 0, 0] = 1  # keeps the opposite corner from being cropped
    scan = Volume(data, np.diag([1.5, 3, 5, 1])).reorient(axis_order)
    tiles = read_tiles(stacks.render_acquired_stacks({"axial": scan}), "acquired", "axial")[..., 0]
    assert tiles.shape == (11, 48, 32) and tiles.mean((1, 2)).argmax() == 9
    assert tiles[9, :20, :14].min() > 80 and max(tiles[9, 28:].max(), tiles[9, :, 18:].max()) < 20


def test_labels_overlay_their_image():
    labels = np.zeros((40, 40, 40), np.float32)
    labels[8:16, 8:24, 16:32], labels[24:32, 8:24, 16:32] = 4, 24
    volume = Volume(labels, np.eye(4)).reorient("LPS")
    image = volume.with_data(np.float32(volume.data == 4))
    figures = stacks.render_enhanced_stacks(image, volume, volume.data > 0)
    for plane in ("sagittal", "coronal", "axial"):
        colors = read_tiles(figures, "labels", plane)
        is_ventricle = (colors == (*TISSUE_COLORS["ventricles"], 255)).all(-1)
        assert np.array_equal(is_ventricle, read_tiles(figures, "enhanced", plane)[..., 0] > 100)
        assert (colors[..., 3] > 0).sum() == 2 * is_ventricle.sum() > 0


def test_checks_use_thresholds_that_applied():
    quality = {"sharpness": 0.5, "ghosting": None, "mismatch": 0.2, "template_fit": 0.4, "noise": 9}
    result = make_volume_result("1", "a", 6, quality=quality)

    def list_failures():
        return [check.title for check in list_quality_checks(result) if check.has_failed]

    assert list_failures() == ["Sharpness", "Largest mismatch"]
    result.provenance = {"has_large_ventricles": True}
    assert list_failures() == ["Largest mismatch"]
