"""`gambas-tools import`, from synthetic DICOM and Flywheel exports to a planned dataset."""

import gzip
import json
import shutil
import tarfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from dicom_files import HIGH_FIELD, write_dicom_series
from helpers import get_public_data, hash_directory, run_program, write_file
from scipy.spatial.transform import Rotation

from gambas_app.bids.importing import dataset
from gambas_app.bids.importing.classification import classify_contrast, find_skip_reason
from gambas_app.bids.importing.series import Series
from gambas_app.bids.plan import make_plan
from gambas_app.bids.tables import read_table
from gambas_app.cli import tools
from gambas_app.config import Selection
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.volume import Volume

PATIENT_ID, BIRTH_DATE, SCAN_DATE = "7700123", "2024-02-10", "2024-05-10"  # 90 days apart
T2W_SIDECAR = {
    "MagneticFieldStrength": 0.006,
    "Manufacturer": "Hyperfine",
    "DeviceSerialNumber": "HG00000001",
    "InstitutionName": "Site A",
    "SeriesDescription": "T2 (AXI)",
    "SeriesNumber": 1,
    "EchoTime": 0.16,
    "RepetitionTime": 2,
}


def make_volume(slice_axis=2, seed=0):
    """Return 7 slices of 10 mm across `slice_axis`, or 4 mm cubes if it is None. No voxel repeats."""
    shape, spacing = [16, 17, 18], [4.0, 4.0, 4.0]
    if slice_axis is not None:
        shape[slice_axis], spacing[slice_axis] = 7, 10
    data = np.random.default_rng(seed).permutation(np.prod(shape)).reshape(shape) % 4096
    affine = nibabel.affines.from_matvec(np.diag(spacing), [-30, -32, -34])
    return Volume(data.astype(np.float32), affine)


class Study:
    """An export in `source`, which is imported into `root` with the key at `key_path`."""

    def __init__(self, directory):
        self.source, self.root = directory / "export", directory / "bids"
        self.key_path, self.ids_path = directory / "bids_key.tsv", directory / "ids.tsv"
        self.series_count = 0

    def add_series(self, patient_id=PATIENT_ID, scan_date=SCAN_DATE, volume=None, **options):
        self.series_count += 1
        defaults = {
            "birth_date": BIRTH_DATE,
            "multi_frame": True,
            "SeriesNumber": self.series_count,
        }
        return write_dicom_series(
            self.source / f"series {self.series_count}",
            volume or make_volume(seed=self.series_count),
            patient_id,
            scan_date,
            **defaults | options,
        )

    def add_nifti(self, name, seed=0, **fields):
        volume, path = make_volume(seed=seed), self.source / f"{name}.nii.gz"
        write_file(self.source / f"{name}.json", json.dumps(T2W_SIDECAR | fields))
        image = nibabel.Nifti1Image(volume.data, volume.affine)
        image.header["descrip"] = image.header["aux_file"] = "Testchild"
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Testchild"))
        nibabel.save(image, path)
        return path

    def run_import(self, *options, ids=None):
        if ids:
            options += ("--ids", write_file(self.ids_path, ids.replace(",", "\t")))
        return tools.main(list(map(str, ["import", self.source, self.root, *options])))

    def list_images(self):
        return sorted(path.name.removesuffix(".nii.gz") for path in self.root.rglob("*.nii.gz"))

    def read_sessions(self, *columns):
        """Return the `columns` of each session, by a name such as "0001/01"."""
        return {
            f"{path.parent.name[4:]}/{row.cells['session_id'][4:]}": tuple(
                map(row.cells.get, columns)
            )
            for path in sorted(self.root.glob("sub-*/*_sessions.tsv"))
            for row in read_table(path, "session_id")
        }

    def read_all_bytes(self):
        """Return the names and the decompressed contents of the dataset's files, in lower case."""
        paths = [path for path in self.root.rglob("*") if path.is_file()]
        contents = [
            (gzip.decompress if p.suffix == ".gz" else bytes)(p.read_bytes()) for p in paths
        ]
        names = [str(path.relative_to(self.root)).encode() for path in paths]
        return b"\n".join(contents + names).lower()


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


@pytest.fixture(scope="module")
def two_sites(tmp_path_factory):
    """An imported study in which two sites use one hospital number."""
    study = Study(tmp_path_factory.mktemp("two_sites"))
    for axis, plane in enumerate(("SAG", "COR", "AXI")):
        for name in (f"T2 ({plane})", f"T2 ({plane}, Fast)"):
            study.add_series(volume=make_volume(axis), SeriesDescription=name, multi_frame=axis > 0)
    study.add_series(
        SeriesDescription=f"T1 (AXI) Testchild {PATIENT_ID}",
        ProtocolName="Testchild",
        ImageComments="Testchild",
        ImageType=["ORIGINAL", "PRIMARY", "T1", "NONE"],
        EchoTime=7,
        InversionTime=300,
    )
    study.add_series(SeriesDescription="FLAIR (AXI)", InversionTime=1400)
    study.add_series(SeriesDescription="Localizer")
    study.add_series(SeriesDescription="Pre-scan calibration")
    study.add_series(scan_date="2024-11-10")
    high_field = HIGH_FIELD | {"InstitutionName": "Site A MRI unit"}
    study.add_series(scan_date="2024-05-13", volume=make_volume(None), **high_field)
    study.add_series(
        scan_date="2024-06-01",
        birth_date="2024-03-05",
        InstitutionName="=Site B",
        DeviceSerialNumber="HG00000002",
        PatientSex="M",
    )
    assert study.run_import() == 0
    return study


def test_series_are_named_by_contrast_plane_and_speed(two_sites):
    first_visit = [
        f"{plane}{fast}_run-1_T2w" for plane in ("axi", "cor", "sag") for fast in ("", "Fast")
    ]
    assert two_sites.list_images() == sorted(
        [
            *(f"sub-0001_ses-01_acq-{name}" for name in first_visit),
            "sub-0001_ses-01_acq-axi_run-1_T1w",
            "sub-0001_ses-01_acq-axi_run-1_FLAIR",
            "sub-0001_ses-02_acq-iso_run-1_T2w",
            "sub-0001_ses-03_acq-axi_run-1_T2w",
            "sub-0002_ses-01_acq-axi_run-1_T2w",
        ]
    )


def test_plan_has_ages_sites_pairs_and_fused_planes(two_sites):
    inputs = make_plan(Selection(root=two_sites.root), all_planes=True).inputs
    summaries = [
        (
            [source.entities["acquisition"] for source in each.sources],
            each.scan.table_metadata.age.value,
            each.scan.site,
            each.scan.table_metadata.columns["sex"],
            each.pairing.gap_days,
        )
        for each in inputs
    ]
    assert summaries == [
        (["axiFast", "corFast", "sagFast"], "90", "Site A", "F", 3),
        (["axi", "cor", "sag"], "90", "Site A", "F", 3),
        (["axi"], "274", "Site A", "F", None),
        (["axi"], "88", "'=Site B", "M", None),
    ]
    assert not any(each.flags for each in inputs)
    names = ("DeviceSerialNumber", "SoftwareVersions", "Manufacturer", "ManufacturersModelName")
    assert [*map(inputs[0].scan.metadata.get, names)] == [
        "HG00000001",
        "rc8.6.0",
        "Hyperfine",
        "swoop",
    ]
    assert two_sites.read_sessions("scanner")["0002/01"] == ("Hyperfine swoop HG00000002",)


def test_dataset_is_valid_bids(two_sites):
    process = run_program("bids-validator-deno", two_sites.root, "--format", "json")
    issues = json.loads(process.stdout)["issues"]["issues"]
    assert not [issue for issue in issues if issue["severity"] == "error"]
    assert process.returncode == 0


def test_identifiers_reach_only_the_private_key(two_sites):
    content = two_sites.read_all_bytes()
    for text in ("testchild", "synthetic", PATIENT_ID, "2024-0", "202402", "202405", "1.2.826"):
        assert text.encode() not in content
    assert PATIENT_ID in two_sites.key_path.read_text()
    assert two_sites.key_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("multi_frame", [False, True])
@pytest.mark.parametrize("axis_order", ["RAS", "LPS", "LPI", "PRI"])
def test_left_stays_left(study, multi_frame, axis_order):
    rotation = nibabel.affines.from_matvec(
        Rotation.from_euler("xyz", [9, -7, 12], True).as_matrix()
    )
    volumes = {}
    for slice_axis, plane in ((0, "sag"), (1, "cor"), (2, "axi"), (None, "iso")):
        volumes[plane] = make_volume(slice_axis).apply_transform(rotation)
        study.add_series(volume=volumes[plane].reorient(axis_order), multi_frame=multi_frame)
    assert study.run_import() == 0
    for plane, expected in volumes.items():
        actual = load_volume(next(study.root.rglob(f"*acq-{plane}_*.nii.gz"))).reorient()
        np.testing.assert_array_equal(actual.data, expected.data)
        np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-3)


def test_marker_at_positive_dicom_x_is_on_the_left(study):
    """DICOM's x increases to the patient's left. This does not rely on the helper's conversion."""
    for path in study.add_series(multi_frame=False):
        instance = pydicom.dcmread(path)
        instance.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        instance.ImagePositionPatient = [-30, -32, 10 * instance.InstanceNumber]
        pixels = np.zeros((instance.Rows, instance.Columns), "<u2")
        pixels[:, -1] = 100  # at x = -30 + 15 * 4 = 30 mm
        instance.PixelData = pixels.tobytes()
        instance.save_as(path)
    assert study.run_import() == 0
    volume = load_volume(next(study.root.rglob("*.nii.gz")))
    np.testing.assert_allclose(volume.grid.to_world(np.argwhere(volume.data))[:, 0], -30)


def test_dry_run_writes_nothing_and_prints_the_same_lines(study, tmp_path, capsys):
    study.add_series(), study.add_series(), study.add_series(SeriesDescription="AAHead_Scout")
    assert study.run_import("--dry-run") == 0
    assert list(tmp_path.iterdir()) == [study.source]
    lines = capsys.readouterr().out.splitlines()[:-1]
    assert "It is a localiser" in lines[0] and "run-2_T2w.nii.gz, at 90 days" in lines[2]
    assert study.run_import() == 0
    assert capsys.readouterr().out.splitlines()[:3] == lines


def test_nested_zips_and_duplicates_give_each_series_once(study, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    directory = study.add_series(multi_frame=False)[0].parent
    shutil.make_archive(str(study.source / "copy.dicom"), "zip", directory)
    zipped_directory = study.add_series()[0].parent
    shutil.make_archive(str(study.source / "second"), "zip", zipped_directory)
    shutil.rmtree(zipped_directory)
    write_file(study.source / "notes.txt", "not DICOM")
    study.source = Path(shutil.make_archive(str(tmp_path / "all"), "zip", study.source))
    assert study.run_import() == 0
    assert study.list_images() == [f"sub-0001_ses-01_acq-axi_run-{run}_T2w" for run in (1, 2)]


def test_later_export_adds_series_and_earlier_visit_without_renumbering(study):
    study.add_series()
    assert study.run_import() == 0
    write_file(
        study.root / "participants.tsv", "participant_id\tMy Notes\tsex\n\nsub-0001\tNA\tF\n"
    )
    hashes = hash_directory(study.root.parent)
    assert study.run_import() == 0 and hash_directory(study.root.parent) == hashes

    image_hashes = hash_directory(study.root, "*_T2w.*")
    shutil.rmtree(study.source)
    study.add_series(SeriesNumber=0), study.add_series(scan_date="2024-03-10")
    study.add_series("0000001", "2024-02-20")
    assert study.run_import() == 0
    assert image_hashes.items() < hash_directory(study.root, "*_T2w.*").items()
    assert "sub-0001_ses-01_acq-axi_run-2_T2w" in study.list_images()
    assert study.read_sessions("age_days", "acq_time") == {
        "0001/01": ("90", "1905-07-01T00:00:00"),
        "0001/02": ("29", "1905-05-01T00:00:00"),
        "0002/01": ("10", "1905-07-01T00:00:00"),
    }
    expected = "participant_id\tMy Notes\tsex\nsub-0001\tNA\tF\nsub-0002\tn/a\tF\n"
    assert (study.root / "participants.tsv").read_text() == expected


def test_removed_subject_stays_removed_and_keeps_its_number(study):
    study.add_series()
    assert study.run_import() == 0
    shutil.rmtree(study.root / "sub-0001")
    study.add_series("2")
    assert study.run_import() == 0
    assert study.list_images() == ["sub-0002_ses-01_acq-axi_run-1_T2w"]
    shutil.rmtree(study.root)
    assert study.run_import() == 0 and len(study.list_images()) == 2


@pytest.mark.parametrize("function", ["write_top_level_files", "add_row", "save_image"])
def test_interrupted_import_resumes(study, monkeypatch, function):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    study.add_series(), study.add_series()
    with monkeypatch.context() as patch:
        patch.setattr(dataset, function, interrupt)
        assert study.run_import() == 130
    assert study.run_import() == 0
    assert study.list_images() == [f"sub-0001_ses-01_acq-axi_run-{run}_T2w" for run in (1, 2)]
    assert study.read_sessions("age_days") == {"0001/01": ("90",)}


def test_lost_or_outdated_key_is_refused(study, capsys):
    study.add_series()
    study.run_import()
    outdated_key = study.key_path.read_text()
    study.add_series("2")
    study.run_import()
    study.add_series("3")
    hashes = hash_directory(study.root)
    study.key_path.write_text(outdated_key)
    assert study.run_import() == 65 and "has no matching row" in capsys.readouterr().err
    study.key_path.unlink()
    assert study.run_import() == 65 and "does not exist" in capsys.readouterr().err
    assert study.run_import("--key", study.root / "code/key.tsv") == 64
    assert hash_directory(study.root) == hashes


def test_bad_series_fail_alone(study, capsys):
    study.add_series(multi_frame=False)[3].unlink()
    truncated = study.add_series()[0]
    truncated.write_bytes(truncated.read_bytes()[:-500])
    anonymous = study.add_series("")[0]
    corrupt = [write_file(study.source / name, "text") for name in ("a.zip", "b.dcm", "c.tar")]
    study.add_series()
    assert study.run_import() == 65
    assert study.list_images() == ["sub-0001_ses-01_acq-axi_run-1_T2w"]
    output = capsys.readouterr().out
    assert "Interslice distance varies" in output and "6 failed" in output
    assert all(f"fail: {path}: " in output for path in (truncated, anonymous, *corrupt))


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([0, 1, 2, 4, 5, 6], "not evenly spaced"),
        ([0, 1, 4, 3, 2, 5, 6], "not stored in spatial order"),
    ],
)
def test_frames_that_dcm2niix_would_misplace_fail(study, capsys, order, message):
    path = study.add_series()[0]
    instance = pydicom.dcmread(path)
    frames = [instance.PerFrameFunctionalGroupsSequence[index] for index in order]
    shared = instance.SharedFunctionalGroupsSequence[0]
    for frame in frames:
        frame.PlaneOrientationSequence = shared.PlaneOrientationSequence
    del shared.PlaneOrientationSequence
    instance.PixelData = instance.pixel_array[order].tobytes()
    instance.PerFrameFunctionalGroupsSequence, instance.NumberOfFrames = frames, len(frames)
    instance.save_as(path)
    assert study.run_import() == 65 and not study.list_images()
    assert message in capsys.readouterr().out


def test_timings_in_functional_groups_decide_the_contrast(study):
    """An Enhanced MR file has no top-level EchoTime, and this FLAIR's labels say T2."""
    path = study.add_series()[0]
    instance = pydicom.dcmread(path)
    del instance.EchoTime
    shared = instance.SharedFunctionalGroupsSequence[0]
    shared.MREchoSequence, shared.MRModifierSequence = [pydicom.Dataset()], [pydicom.Dataset()]
    shared.MREchoSequence[0].EffectiveEchoTime = 170
    shared.MRModifierSequence[0].InversionRecovery = "YES"
    shared.MRModifierSequence[0].InversionTimes = 1400
    instance.save_as(path)
    assert study.run_import() == 0
    assert study.list_images() == ["sub-0001_ses-01_acq-axi_run-1_FLAIR"]


def test_series_that_has_grown_is_reported_and_can_be_imported_again(study, capsys):
    last_path = study.add_series(multi_frame=False)[-1]
    last_slice = last_path.read_bytes()
    last_path.unlink()
    assert study.run_import() == 0
    last_path.write_bytes(last_slice)
    assert study.run_import() == 65 and "was made from 6" in capsys.readouterr().out
    (path := next(study.root.rglob("*.nii.gz"))).unlink()
    study.key_path.write_text(study.key_path.read_text().replace("imported", "pending"))
    assert study.run_import() == 0 and nibabel.load(path).shape[2] == 7


def test_id_table_names_subjects_and_supplies_birth_dates(study, capsys):
    study.add_series("0042", birth_date=""), study.add_series("B7", **HIGH_FIELD)
    study.add_series("unlisted")
    assert study.run_import(ids="patient_id,participant_id\n42,sub-P1\n") == 65
    assert "has no row in" in capsys.readouterr().out
    assert study.read_sessions("age_days") == {"P1/01": (None,)}
    assert study.run_import() == 65 and "came from a table" in capsys.readouterr().out
    assert study.run_import(ids="patient_id,participant_id\nB7,P1\n") == 65
    assert "which another patient has" in capsys.readouterr().out
    assert study.run_import(ids="patient_id,participant_id\n42,P2\n") == 65
    assert "never renamed" in capsys.readouterr().out
    ids = f"patient_id,participant_id,dob\n42,P1,{BIRTH_DATE}\nB7,P1,\nunlisted,P3,\n"
    assert study.run_import(ids=ids) == 0
    assert study.read_sessions("age_days") == dict.fromkeys(("P1/01", "P1/02", "P3/01"), ("90",))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,P_1,", "line 2, column participant_id"),
        ("1,P1,03/04/2024", "line 2, column birth_date"),
        ("1.2E+11,P1,", "line 2, column patient_id"),
        ("1,P1,\n01,P2,", "line 3, column patient_id"),
    ],
)
def test_invalid_id_table_is_refused_before_any_work(study, capsys, rows, message):
    study.source.mkdir()
    assert study.run_import(ids=f"patient_id,participant_id,birth_date\n{rows}\n") == 65
    assert message in capsys.readouterr().err and not study.root.exists()


@pytest.mark.parametrize(
    ("second_patient", "ids"),
    [
        ({"birth_date": ""}, None),
        ({"PatientName": "Synthetic^Otherchild"}, None),
        ({"birth_date": "2024-03-05"}, f"patient_id,participant_id\n{PATIENT_ID},P1\n"),
    ],
)
def test_ambiguous_hospital_number_needs_a_site_column(study, capsys, second_patient, ids):
    study.add_series(), study.add_series(InstitutionName="Site B", **second_patient)
    assert study.run_import(ids=ids) == 65 and not study.list_images()
    assert "also used at site" in capsys.readouterr().out
    ids = f"patient_id,participant_id,site\n{PATIENT_ID},P1,site a\n{PATIENT_ID},P2,Site B\n"
    assert study.run_import(ids=ids) == 0
    assert study.read_sessions("site") == {"P1/01": ("Site A",), "P2/01": ("Site B",)}


def test_one_number_with_two_birth_dates_at_one_site_fails(study, capsys):
    study.add_series(), study.add_series(scan_date="2024-08-01", birth_date="2024-03-05")
    assert study.run_import() == 65 and not study.list_images()
    assert "disagree on birth_date" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("birth_date", "header_age", "expected"),
    [
        (BIRTH_DATE, "003M", ("90", "days")),
        (BIRTH_DATE, "000Y", ("90", "days")),
        ("", "090D", ("90", "days")),
        ("2024-01-01", "003M", ("003M", "months")),
        ("2023-02-10", "013W", ("013W", "weeks")),
        ("2024-06-10", "", None),
    ],
)
def test_age_is_exact_or_keeps_its_resolution(study, birth_date, header_age, expected):
    study.add_series(birth_date=birth_date, PatientAge=header_age)
    assert study.run_import() == 0
    age = make_plan(Selection(root=study.root)).inputs[0].scan.table_metadata.age
    assert (age and (age.value, age.unit)) == expected


def test_flywheel_sync_export(study, capsys):
    subject = "project/SUBJECTS/Testchild"
    session = f"{subject}/SESSIONS/visit"
    for name, content in {
        f"{subject}/Testchild": {"sex": "male", "date_of_birth": BIRTH_DATE},
        f"{session}/visit": {
            "timestamp": "2024-05-09T23:00:00+00:00",
            "timezone": "Africa/Blantyre",
        },
        f"{subject}/SESSIONS/later/later": {"age": 200 * 86400},
    }.items():
        write_file(study.source / f"{name}.flywheel.json", json.dumps(content))
    study.add_nifti(f"{session}/ACQUISITIONS/1/FILES/Testchild", PatientName="Testchild")
    study.add_nifti(
        f"{subject}/SESSIONS/later/ACQUISITIONS/1/FILES/scan", 1, InstitutionName="Unit"
    )
    study.add_nifti(f"{session}/ACQUISITIONS/2/FILES/scan", 2, SeriesNumber=2)
    dicom_directory = study.add_series(SeriesNumber=2, PatientSex="")[0].parent
    archive = study.source / session / "ACQUISITIONS/2/FILES/scan.dicom"
    shutil.make_archive(str(archive), "zip", dicom_directory)
    shutil.rmtree(dicom_directory)
    assert study.run_import() == 0
    assert "DICOM of its acquisition is used instead" in capsys.readouterr().out
    assert len(study.list_images()) == 3 and b"testchild" not in study.read_all_bytes()
    assert study.read_sessions("age_days") == {"0001/01": ("90",), "0001/02": ("200",)}
    assert "sub-0001\tM" in (study.root / "participants.tsv").read_text()
    actual = load_volume(next(study.root.rglob("*ses-01*run-1_T2w.nii.gz")))
    np.testing.assert_array_equal(actual.data, make_volume().data)
    np.testing.assert_allclose(actual.affine, make_volume().affine)


def test_unmarked_flywheel_layout_needs_its_option(study, capsys):
    study.add_nifti("child1/2024-05-10 10_00_00/T2/scan")
    study.add_nifti("child1/2024-05-20 10_00_00/T2/scan", 1)
    path = study.add_nifti("child2/visit/T2/scan", 2)
    image = nibabel.load(path)
    image.set_qform(np.diag([-1, 1, 1, 1]) @ image.affine, 1, update_affine=False)
    nibabel.save(nibabel.Nifti1Image(image.get_fdata(), None, image.header), path)
    assert study.run_import() == 65 and "--flywheel-layout" in capsys.readouterr().out
    assert study.run_import("--flywheel-layout") == 65
    assert f"{path}: its qform and sform disagree" in capsys.readouterr().out
    expected = {"0001/01": ("1905-07-01T00:00:00",), "0001/02": ("1905-07-11T00:00:00",)}
    assert study.read_sessions("acq_time") == expected


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("T2 (AXI)", {"EchoTime": 0.17, "InversionTime": 1.4}, "FLAIR"),
        ("T1 FLAIR", {"EchoTime": 0.02, "InversionTime": 0.9}, "T1w"),
        ("head", {"EchoTime": 0.1, "RepetitionTime": 3}, "T2w"),
        ("T2 (AXI)", {}, "T2w"),
        ("pd+t2_tse", {"EchoTime": 0.01}, None),
        ("T1 (AXI)", {"EchoTime": 0.16, "RepetitionTime": 2}, None),
        ("T2 (AXI)", {"EchoTime": 0.16, "ImageType": ["ORIGINAL", "PRIMARY", "P"]}, None),
        ("head", {"EchoTime": 0.09, "RepetitionTime": 8, "ScanningSequence": "EP\\SE"}, None),
    ],
)
def test_contrast_follows_timings_and_name(name, fields, expected):
    assert classify_contrast({"SeriesDescription": name, **fields}) == expected


def test_real_sidecars_get_their_published_contrast():
    with tarfile.open(get_public_data("ds006557_metadata.tar.gz")) as archive:
        sidecars = {
            member.name: json.load(archive.extractfile(member))
            for member in archive
            if member.name.endswith(("_T1w.json", "_T2w.json")) and "/anat/" in member.name
        }
    assert len(sidecars) > 300
    for name, sidecar in sidecars.items():
        assert find_skip_reason(Series("", sidecar, is_dicom=False)) is None
        assert name.endswith(f"_{classify_contrast(sidecar)}.json")
