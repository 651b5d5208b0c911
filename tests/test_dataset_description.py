"""The `SourceDatasets` of the output directory."""

import json

import pytest
from bidsschematools.schema import load_schema
from fake_steps import update_json
from helpers import write_file

from gambas_app.bids.derivatives import describe_dataset
from gambas_app.errors import UsageError


@pytest.fixture
def description_path(tmp_path):
    write_file(tmp_path / "bids/dataset_description.json", '{"Name": "Site A"}')
    describe_dataset(tmp_path / "out", tmp_path / "bids", {})
    return tmp_path / "out/dataset_description.json"


def test_source_dataset_has_key_that_bids_defines(description_path, tmp_path):
    description = json.loads(description_path.read_text())
    assert description["SourceDatasets"] == [{"URL": "bids:raw:", "Name": "Site A"}]
    assert "URL" in load_schema().objects.metadata.SourceDatasets["items"].properties
    assert description["DatasetLinks"]["raw"] == (tmp_path / "bids").as_uri()


@pytest.mark.parametrize(
    ("recorded", "expected_url"),
    [({"Name": "Site A"}, "bids:raw:"), ({"Name": "Site A", "URL": "file:///a"}, "file:///a")],
)
def test_rerun_adds_missing_url_and_keeps_edits(description_path, tmp_path, recorded, expected_url):
    update_json(description_path, SourceDatasets=[recorded])
    describe_dataset(tmp_path / "out", tmp_path / "bids", {})
    source = json.loads(description_path.read_text())["SourceDatasets"]
    assert source == [{"Name": "Site A", "URL": expected_url}]


@pytest.mark.parametrize("recorded", [[{"Name": "Site B", "URL": "bids:raw:"}], [], "Site A"])
def test_rerun_refuses_other_source_dataset(description_path, tmp_path, recorded):
    update_json(description_path, SourceDatasets=recorded)
    with pytest.raises(UsageError, match="another dataset"):
        describe_dataset(tmp_path / "out", tmp_path / "bids", {})
