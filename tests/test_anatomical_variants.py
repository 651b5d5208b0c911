"""The anatomy that the segmenter's simulator adds to elderly label maps."""

import numpy as np
import pytest

from gambas_app.anatomy.tissues import Tissue
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.simulation.cortex import dilate_cerebellum
from gambas_app.simulation.septum import add_septum
from gambas_app.simulation.subject import SubjectParameters

GRID = Grid.from_center(np.zeros(3), (48, 48, 48))
X, RADIUS = GRID.get_points()[..., 0], np.linalg.norm(GRID.get_points(), axis=-1)


def make_tissues(*tissues_by_radius):
    """Return concentric spheres of (radius, tissue) pairs, from the innermost, in white matter."""
    radii, tissues = zip(*tissues_by_radius, strict=True)
    return np.select([radius > RADIUS for radius in radii], tissues, Tissue.WHITE).astype(np.uint8)


@pytest.mark.parametrize(("age_months", "expected_cavum_fraction"), [(0, 0.7), (480, 0.1)])
def test_septum_parts_touching_ventricles(age_months, expected_cavum_fraction):
    rng, tissues = np.random.default_rng(0), make_tissues((14, Tissue.LATERAL_VENTRICLE))
    subject, has_cavum = SubjectParameters.draw_typical(rng, age_months), []
    volumes = Volume(subject.signal[tissues], GRID.affine), Volume(tissues, GRID.affine)
    for _ in range(40):
        image, labels = (each.data for each in add_septum(*volumes, X > 0, subject, rng))
        has_cavum.append((labels == Tissue.CSF).any())
        assert (labels == tissues)[np.abs(X) > 4].all()
        assert not (labels == Tissue.LATERAL_VENTRICLE)[(np.abs(X) < 1) & (RADIUS < 10)].any()
        is_septum = (labels == Tissue.WHITE) & (RADIUS < 10)
        assert (image[is_septum] < 0.8 * subject.signal[Tissue.LATERAL_VENTRICLE]).all()
    assert np.mean(has_cavum) == pytest.approx(expected_cavum_fraction, abs=0.15)


def test_cerebellum_dilates_only_into_csf_and_not_in_newborns():
    rng = np.random.default_rng(0)
    tissues = make_tissues((14, Tissue.CEREBELLAR_CORTEX), (20, Tissue.CSF))
    tissues[(X > 0) & (tissues == Tissue.CSF)] = Tissue.CORTEX
    assert np.array_equal(dilate_cerebellum(tissues, 0, rng), tissues)
    is_changed = np.any([dilate_cerebellum(tissues, 360, rng) != tissues for _ in range(10)], 0)
    assert set(tissues[is_changed]) == {Tissue.CSF} and 15 < RADIUS[is_changed].max() < 16
