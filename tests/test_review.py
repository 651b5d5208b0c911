"""qc.html in a browser, and `group` with qc_ratings.tsv."""

import json
import os

import pytest
from fake_steps import add_noise_scan
from helpers import write_ages, write_file
from studies import Study

from gambas_app.bids.tables import read_table

SOURCES = {label: f"sub-{label}/anat/sub-{label}_T2w.nii.gz" for label in ("01", "02", "03")}
COMMENT = '=1+1 "wrap" <img src=x onerror=alert(1)> é'


@pytest.fixture
def study(tmp_path, fake_steps, tiny_model):
    """Three processed scans, of which that of sub-02 shows motion."""
    study = Study(tmp_path)
    for label in SOURCES:
        add_noise_scan(study.dataset, f"sub-{label}")
    write_ages(study.dataset, **dict.fromkeys(SOURCES, 0))
    fake_steps.flags["enhance"] = {"motion": "The scan shows motion."}
    assert study.run_level("participant", "--model", tiny_model, "--participant-label", "02") == 0
    fake_steps.flags.clear()
    assert study.run_level("participant", "--model", tiny_model) == 0
    return study


def write_ratings(study, text):
    return write_file(study.output / "qc_ratings.tsv", text)


def read_exclusions(study):
    """Run `group`, and return the reasons of the excluded subjects, on which all tables must agree."""
    study.run_group()
    reasons = [
        study.read_table(name)
        .dropna(subset="left_out_because")
        .set_index("participant_id")
        .left_out_because.to_dict()
        for name in ("sessions", "status", "volumes", "metrics")
    ]
    sessions = study.read_table("sessions")
    assert all(each == reasons[0] for each in reasons)
    assert set(sessions.participant_id[sessions.cortex_ml.isna()]) == set(reasons[0])
    return reasons[0]


def test_scan_rated_in_browser_is_left_out(study, page):
    assert read_exclusions(study) == {"sub-02": "motion"}
    url = (study.output / "qc.html").as_uri()
    page.goto(url)
    assert page.inner_text("#name") == "sub-02_T2w" and "motion" in page.inner_text("#exclusions")
    page.keyboard.press("p")
    failed = page.inner_text("#name").removesuffix("_T2w")
    page.keyboard.press("m")
    page.keyboard.type(COMMENT)  # its letters must not act as keys
    page.keyboard.press("Enter")
    page.keyboard.press("f")
    page.reload()
    assert page.inner_text("#progress") == "2 of 3 rated, 2 not saved"
    assert page.inner_text("#rating") == "unrated"
    page.select_option("#rating-filter", "fail")
    assert (page.inner_text("#position"), page.input_value("#comment")) == ("1 of 1", COMMENT)
    page.select_option("#rating-filter", "")
    page.keyboard.press("c")
    assert page.locator("#sheet button").count() == 3 and failed in page.inner_text(
        "#sheet .failed"
    )
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(path := study.output / download.value.suggested_filename)
    assert read_exclusions(study) == {failed: "rated fail"}
    assert f"'{COMMENT}" in [row.cells.get("comment") for row in read_table(path, "source")]

    # An edit in a spreadsheet prevails over what the browser has stored.
    write_ratings(study, path.read_text().replace("\tpass\t", "\tFail\t"))
    assert set(read_exclusions(study)) == {failed, "sub-02"}
    page.reload()
    page.select_option("#rating-filter", "fail")
    assert page.inner_text("#position") == "1 of 2"

    other = write_file(
        study.root / "other.tsv", f'\ufeffRating\tSource\r\nPASS \t"{failed}_T2w.nii.gz"\r\n'
    )
    page.set_input_files("#load", other)
    page.get_by_text("Loaded 1 ratings").wait_for()
    assert page.inner_text("#position") == "1 of 1"
    page.set_input_files("#load", write_file(other, "source\trating\nsub-01_T2w\tmaybe\n"))
    page.get_by_text("'maybe'").wait_for()


@pytest.mark.parametrize(
    "text",
    [
        "source\trating\tcomment\n{01}\tfail\tn/a\n{02}\tpass\t\n{03}\tn/a\tlook again\n",
        '\ufeffRatings\r\n\r\n"Rating"\t"Source"\t\r\n"FAIL "\t"anat\\sub-01_T2w.nii.gz"\r\nPass\tsub-02_T2w\r\n\t\t\r\n',
        'source\trating\tcomment\n{01}\tfail\t"two\nlines"\n{01}\t\n{02}\tpass\n{02}\tpass\n{03}\tNA\n',
    ],
)
def test_fail_excludes_and_pass_readmits(study, text):
    for label, source in SOURCES.items():
        text = text.replace(f"{{{label}}}", source)
    write_ratings(study, text)
    assert read_exclusions(study) == {"sub-01": "rated fail"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source\trating\nsub-01_T2w\tbad\n", "line 2, column rating: 'bad'"),
        ("source\trating\nsub-1_T2w\tfail\n", "is no scan of this study"),
        ("source\trating\nsub-01_T2w\tfail\nsub-01_T2w\tpass\n", "both pass and fail"),
        ("source\tverdict\nsub-01_T2w\tfail\n", "has no column rating"),
        ("source,rating\nsub-01_T2w,fail\n", "separate the columns with tabs"),
    ],
)
def test_unclear_ratings_stop_group(study, capsys, text, message):
    write_ratings(study, text)
    assert study.run_level("group") == 65 and message in capsys.readouterr().err
    assert not (study.output / "group_sessions.tsv").exists()


def test_newer_copy_under_another_name_stops_group(study, capsys):
    os.utime(write_ratings(study, "source\trating\n"), (1, 1))
    copy = write_file(study.output / "qc_ratings (1).tsv", "source\trating\nsub-01_T2w\tfail\n")
    assert study.run_level("group") == 65 and copy.name in capsys.readouterr().err
    copy.replace(study.output / "qc_ratings.tsv")
    assert "sub-01" in read_exclusions(study)


@pytest.mark.parametrize("has_fingerprints", [False, True])
def test_rating_lapses_only_when_its_scan_changes(study, tiny_model, capsys, has_fingerprints):
    write_ratings(study, "source\trating\nsub-01_T2w\tfail\nsub-03_T2w\tfail\n")
    assert set(read_exclusions(study)) == {"sub-01", "sub-02", "sub-03"}
    if has_fingerprints:
        record_path = study.output / "records/ratings.json"
        rows = (
            f"{s}\tfail\t{r['fingerprint']}\n"
            for s, r in json.loads(record_path.read_text()).items()
        )
        write_ratings(study, f"source\trating\tfingerprint\n{''.join(rows)}")
        record_path.unlink()
    study.run_group("--participant-label", "02")
    add_noise_scan(study.dataset, "sub-01", seed=1)
    write_ages(study.dataset, **{"01": 0, "02": 0, "03": 0.5})
    assert study.run_level("participant", "--model", tiny_model) == 0
    for _ in range(2):
        assert set(read_exclusions(study)) == {"sub-02", "sub-03"}
        assert "sub-01_T2w.nii.gz: has changed, so its rating has lapsed" in capsys.readouterr().err
