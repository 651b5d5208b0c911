"""`fetch` against a loopback server, and an end-to-end run with mock published files."""

import hashlib
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import requests
from helpers import add_scan, get_public_data, run_program, write_ages, write_file

from gambas_app.assets import published
from gambas_app.assets.fetch import download_file, is_installed
from gambas_app.assets.published import PublishedFile
from gambas_app.bids.results import list_result_files, read_result
from gambas_app.cli import tools
from gambas_app.errors import DataError
from gambas_app.imaging.loading import load_volume, save_volume
from gambas_app.imaging.volume import Grid
from gambas_app.segmentation.selection import resolve_segmenter

CONTENT = bytes(range(256)) * 1200


class FaultInjectingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        failure_mode = self.server.failure_modes.pop(0) if self.server.failure_modes else None
        content = self.server.files.get(get_resource_name(self.path))
        offset = (
            0 if failure_mode == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        )
        self.server.requests.append((self.path, offset))
        if content is None:
            return self.send_error(404)
        body = (content[::-1] if failure_mode == "corrupt" else content)[offset:]
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: 2**16] if failure_mode in ("stall", "truncate") else body)
        time.sleep(0.6 * (failure_mode == "stall"))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler) as server:
        server.files, server.failure_modes, server.requests = {"a.bin": CONTENT}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def source_server(server, monkeypatch):
    """`server`, which receives every request for an https URL, with that URL's host in its path."""
    get = requests.get
    monkeypatch.setattr(
        requests,
        "get",
        lambda url, **options: get(f"{server.url}/{url.removeprefix('https://')}", **options),
    )
    return server


def get_resource_name(url):
    """Return the key of `url` in the server's `files`."""
    return url.rsplit("/", 1)[1]


def make_published_file(url, name="a.bin"):
    return PublishedFile(
        "gambas", name, (f"{url}/{name}",), (f"sha256:{hashlib.sha256(CONTENT).hexdigest()}",)
    )


def download_test_file(file, directory):
    download_file(file, directory, lambda *_: None, timeout=0.3)


@pytest.mark.parametrize(
    ("failure_modes", "expected_offsets"),
    [
        (["stall", "truncate"], [0, 2**16, 2**17]),
        (["truncate", "no ranges"], [0, 0]),
        (["truncate", "corrupt"], [0, 2**16, 0]),
    ],
)
def test_download_resumes_and_verifies_content(server, tmp_path, failure_modes, expected_offsets):
    server.failure_modes = failure_modes.copy()
    for _ in range(2):
        download_test_file(make_published_file(server.url), tmp_path)
    assert (tmp_path / "a.bin").read_bytes() == CONTENT
    assert [offset for _, offset in server.requests] == expected_offsets


def test_download_rejects_checksum_mismatch(server, tmp_path):
    server.failure_modes = ["corrupt"]
    with pytest.raises(DataError, match="checksum differs"):
        download_test_file(make_published_file(server.url), tmp_path)
    assert not (tmp_path / "a.bin").exists()


@pytest.mark.parametrize(
    ("pinned_content", "plain_content", "expected_request_count"),
    [
        (b"current", None, 1),
        (None, b"current", 2),
        (None, b"earlier", 2),
        (b"<xml>", b"current", 2),
    ],
)
def test_download_prefers_pinned_url_and_accepts_either_checksum(
    server, tmp_path, pinned_content, plain_content, expected_request_count
):
    urls = (f"{server.url}/a.bin?versionId=2", f"{server.url}/a.bin")
    checksums = tuple(f"md5:{hashlib.md5(each).hexdigest()}" for each in (b"current", b"earlier"))
    file = PublishedFile("templates", "a.bin", urls, checksums)
    server.files = dict(
        zip(map(get_resource_name, urls), (pinned_content, plain_content), strict=True)
    )
    download_test_file(file, tmp_path)
    assert (tmp_path / "a.bin").read_bytes() == (plain_content or pinned_content)
    assert [server.url + path for path, _ in server.requests] == list(urls[:expected_request_count])
    assert is_installed(file, tmp_path)
    assert not is_installed(file, write_file(tmp_path / "a.bin", "another version").parent)


def test_download_skips_other_urls_of_unreachable_host(tmp_path, monkeypatch):
    requested_urls = set()

    def raise_timeout(url, **_):
        requested_urls.add(url)
        raise requests.Timeout

    monkeypatch.setattr(requests, "get", raise_timeout)
    file = published.list_mniinfant_files()[1, 0, 2]
    with pytest.raises(DataError, match="timed out"):
        download_test_file(file, tmp_path)
    assert requested_urls == {file.urls[0]}


def test_mniinfant_manifest_has_current_and_earlier_version():
    file = published.list_mniinfant_files()[1, 0, 2]
    assert file.urls[0] == f"{file.urls[1]}?versionId=CfQ74XpLXN3n9t6TWepHX.cbNFSswtUh"
    assert file.checksums == (
        "md5:1fa151f7da540bb219f127c888e0776a",
        "md5:cb4c269b9bcc37677ff4da4bb7a41d28",
    )


def test_fetch_falls_back_to_real_synthseg_1(source_server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GAMBAS_HOME", str(tmp_path))
    arguments = ["fetch", "--only", "synthseg"]
    assert tools.main(arguments) == 65
    assert "will be used instead" not in capsys.readouterr().err
    weights_path = get_public_data("synthseg/synthseg_1.0.h5")
    source_server.files = {weights_path.name: weights_path.read_bytes()}
    assert tools.main(arguments) == 0
    assert "SynthSeg 1.0 will be used instead of 2.0" in capsys.readouterr().err
    assert source_server.requests[-1][0].startswith("/raw.githubusercontent.com/BBillot/SynthSeg/")
    assert resolve_segmenter("synthseg").path == tmp_path / weights_path.name
    assert tools.main([*arguments, "--list"]) == 0
    assert "installed  synthseg        synthseg_1.0.h5" in capsys.readouterr().out
    assert tools.main(["fetch", "--dest", str(tmp_path / "copy"), "--from", str(weights_path)]) == 0


@pytest.mark.parametrize("component", ["lpips", "resvit", "synthseg-robust"])
def test_optional_file_fails_fetch_only_if_selected(
    server, tmp_path, monkeypatch, capsys, component
):
    optional_file = replace(make_published_file(server.url, "missing.bin"), component=component)
    files = [optional_file, make_published_file(server.url)]
    monkeypatch.setattr(published, "list_published_files", lambda: files)
    assert tools.main(["fetch", "--dest", str(tmp_path)]) == 0
    assert f"The optional {component} is missing" in capsys.readouterr().err
    assert tools.main(["fetch", "--dest", str(tmp_path), "--only", component]) == 65


def test_fetch_reads_mirror_by_file_name(server, tmp_path, monkeypatch):
    files = [make_published_file(f"{server.url}/source")]
    monkeypatch.setattr(published, "list_published_files", lambda: files)
    assert tools.main(["fetch", "--dest", str(tmp_path), "--mirror", f"{server.url}/mirror/"]) == 0
    assert server.requests == [("/mirror/a.bin", 0)]


def test_download_uses_http_proxy(server, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("http_proxy", server.url)
    download_test_file(make_published_file(server.url), tmp_path)
    assert server.requests == [(f"{server.url}/a.bin", 0)]  # only a proxy receives an absolute URL


def test_fetch_continues_after_failure_and_installs_local_files(
    server, tmp_path, monkeypatch, capsys
):
    files = [make_published_file(server.url, "missing.bin"), make_published_file(server.url)]
    for module in ("published", "fetch"):
        monkeypatch.setattr(f"gambas_app.assets.{module}.list_published_files", lambda: files)
    fetch_arguments = ["fetch", "--dest", str(tmp_path / "home")]
    assert tools.main(fetch_arguments) == 65 and "HTTP 404" in capsys.readouterr().err
    assert tools.main([*fetch_arguments, "--list"]) == 0
    assert [
        line.split()[0] for line in capsys.readouterr().out.splitlines() if "gambas " in line
    ] == ["missing", "installed"]
    assert (
        tools.main(
            [*fetch_arguments, "--from", str(write_file(tmp_path / "missing.bin", "<html>"))]
        )
        == 65
    )
    assert (
        tools.main([*fetch_arguments, "--from", str(write_file(tmp_path / "renamed (1)", CONTENT))])
        == 0
    )
    assert is_installed(files[0], tmp_path / "home")


def test_published_file_supports_git_and_md5_checksums_and_annex_urls(tmp_path):
    path = write_file(tmp_path / "hello", "hello\n")
    assert PublishedFile(
        "", "", (), ("git:ce013625030ba8dba906f756967f9e9ca394464a",)
    ).matches_checksum(path)
    assert PublishedFile("", "", (), ("md5:b1946ac92492d2347c6235b4d2611184",)).matches_checksum(
        path
    )
    assert (
        "/bee/241/" in published.SYNTHSEG.urls[0]
        and "/187/db4/" in published.SYNTHSEG_ROBUST.urls[0]
    )


def test_participant_run_uses_fetched_model_template_and_segmenter(
    source_server, tmp_path, monkeypatch, authors_weights, synthseg_weights, newborn
):
    # That template is larger than life. At a newborn's size, its grid keeps SynthSeg quick.
    nihpd = load_volume(get_public_data("templates/nihpd_brain_1mm_T2w.nii.gz"))
    nihpd = nihpd.apply_transform(np.diag([0.78, 0.78, 0.78, 1]))
    grid = Grid.from_center(
        nihpd.grid.to_world(np.argwhere(nihpd.data > 0).mean(0)), (128, 160, 160)
    )
    save_volume(nihpd.resample_to(grid), template := tmp_path / "mniinfant.nii.gz")
    authors_template = load_volume(template).reorient("LIP")
    save_volume(authors_template, tmp_path / "Template.nii.gz")
    mock_paths = {
        published.GAMBAS_WEIGHTS: authors_weights,
        published.AUTHORS_TEMPLATE: tmp_path / "Template.nii.gz",
        published.SYNTHSEG: synthseg_weights,
        **dict.fromkeys(published.list_mniinfant_files().values(), template),
    }
    # Each is served only at its preferred URL. The optional files are unavailable.
    source_server.files = {
        get_resource_name(file.urls[0]): path.read_bytes() for file, path in mock_paths.items()
    }
    monkeypatch.setenv("GAMBAS_HOME", str(tmp_path / "home"))
    # The mock files have different checksums.
    monkeypatch.setattr(PublishedFile, "matches_checksum", lambda *_: True)
    assert tools.main(["fetch"]) == 0
    assert {*(tmp_path / "home").glob("*.h5")} == {published.SYNTHSEG.path}

    # Masking out the scalp makes the head fit in one patch.
    scan = newborn[1]["axial"]
    distance = ((scan.grid.get_points() - scan.grid.center) ** 2).sum(-1) ** 0.5
    add_scan(tmp_path / "bids", "sub-01", volume=scan.with_data(scan.data * (distance < 56)))
    write_ages(tmp_path / "bids", **{"01": 4})
    process = run_program("gambas-bids", tmp_path / "bids", tmp_path / "out", "participant")
    assert (
        "Model: published. Templates: MNIInfant+authors. Segmenter: unet, and SynthSeg"
        in process.stderr
        and "Traceback" not in process.stderr
    )
    (result,) = map(read_result, list_result_files(tmp_path / "out"))
    assert (
        result.provenance["template"] == "the GAMBAS authors' via MNIInfant, cohort 2"
        and result.methods["enhanced"].synthseg.segmenter == "synthseg"
    )
    assert '"axis_order": "LIP"' in (tmp_path / "out/records/settings.json").read_text()
    enhanced = load_volume(tmp_path / "out/sub-01/anat/sub-01_space-aligned_desc-gambas_T2w.nii.gz")
    assert enhanced.grid.matches(authors_template.grid) and 100 < enhanced.data.max() <= 255
