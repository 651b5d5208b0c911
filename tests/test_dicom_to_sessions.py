"""The whole route, with real steps: from a scanner's DICOM files to group_sessions.tsv."""

import pytest
from dicom_files import write_dicom_series
from studies import Study

from gambas_app.anatomy.growth import get_typical_icv_ml
from gambas_app.cli import tools


def test_dicom_gives_session_row(newborn, tiny_model, tmp_path):
    study, scan = Study(tmp_path), newborn[1]["axial"]
    identifiers = {"birth_date": "2024-03-02", "PatientName": "Testname^Baby", "PatientSex": "F"}
    write_dicom_series(tmp_path / "dicom", scan, "MRN8675309", "2024-03-05", **identifiers)
    assert tools.main(["import", str(tmp_path / "dicom"), str(study.dataset)]) == 0
    assert study.run_level("participant", "--model", tiny_model) == 0
    study.run_group()
    row = study.read_table("sessions").squeeze()
    expected = {
        "participant_id": "sub-0001",
        "sex": "F",
        "site": "Site A",
        "scanner_serial_number": "HG00000001",
        "software_version": "rc8.6.0",
        "segmenter": "unet",
    }
    assert row[list(expected)].to_dict() == expected
    assert row.age_months == pytest.approx(3 * 12 / 365.25)
    assert row.total_intracranial_ml == pytest.approx(get_typical_icv_ml(0), rel=0.2)
    assert row.total_brain_ml + row.all_csf_ml == pytest.approx(row.total_intracranial_ml, rel=1e-5)
    for path in study.output.rglob("*"):
        if path.suffix in (".tsv", ".json", ".md"):
            assert not any(text in path.read_text() for text in ("MRN867", "Testname", "2024-03"))
