"""Download and verification of the published files. No other module accesses the network."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import requests
from filelock import FileLock

from gambas_app.assets.published import PublishedFile, list_published_files
from gambas_app.errors import DataError, WriteError
from gambas_app.files import hash_file, write_atomically, write_text

ContentValidator = Callable[[PublishedFile, Path], None]  # raises DataError on invalid content
ProgressCallback = Callable[[int, int | None], None]  # (downloaded bytes, total bytes)

MAX_ATTEMPTS = 4


class _HostUnreachableError(DataError):
    """The connection failed or timed out, so other URLs on that host would fail too."""


def is_installed(file: PublishedFile, directory: Path) -> bool:
    """Return whether `file` is in `directory` and has its published or recorded checksum."""
    path = directory / file.name
    if not path.exists():
        return False
    if file.checksums:
        return file.matches_checksum(path)
    checksum_path = _get_checksum_path(path)
    return checksum_path.exists() and checksum_path.read_text(encoding="utf-8").startswith(
        hash_file(path)
    )


def download_file(
    file: PublishedFile,
    directory: Path,
    validate_content: ContentValidator,
    *,
    mirror: str | None = None,
    timeout: float = 30,
    progress: ProgressCallback | None = None,
) -> None:
    """Download `file` into `directory`, resuming a partial download if there is one.

    The file is renamed to its final path only after it passes its checksum and `validate_content`.
    Its URLs are tried in order, unless `mirror` gives another base URL. `timeout` is in seconds,
    and `progress` is called after each chunk.
    """
    urls = (f"{mirror.rstrip('/')}/{file.name}",) if mirror else file.urls
    download_directory = directory / ".downloads"

    def download_url(url: str) -> Path:
        # One partial file per URL, so that data from two sources is never concatenated.
        url_hash = hashlib.sha256(url.encode()).hexdigest()[:8]
        partial_path = download_directory / f"{url_hash}-{file.name}"
        _download_with_retries(file, url, partial_path, validate_content, timeout, progress)
        return partial_path

    try:
        download_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(download_directory / f"{file.name}.lock"):
            if is_installed(file, directory):
                return
            if not (directory / file.name).exists() or not _register_existing_file(
                file, directory / file.name, validate_content
            ):
                partial_path = _download_first_valid(urls, download_url)
                _record_checksum(file, partial_path.replace(directory / file.name))
    except OSError as error:
        raise WriteError(
            f"{directory}: cannot be written ({error.strerror}). Free space, or use --dest."
        ) from error


def install_local_files(
    paths: Iterable[Path], directory: Path, validate_content: ContentValidator
) -> list[PublishedFile]:
    """Verify manually downloaded files, copy them into `directory`, and return their entries.

    `paths` are files or directories. A file is identified by name, or else by checksum, and must
    pass `validate_content`.
    """
    installed = []
    for source_path in paths:
        if not source_path.exists():
            raise DataError(f"{source_path}: does not exist. Check the path.")
        candidates = (
            sorted(p for p in source_path.iterdir() if p.is_file())
            if source_path.is_dir()
            else [source_path]
        )
        identified_files = [(path, file) for path in candidates if (file := _identify_file(path))]
        if not identified_files:
            raise DataError(
                f"{source_path}: matches no published file by name or checksum. `fetch --list` shows their sources."
            )
        for path, file in identified_files:
            _verify_file(file, path, str(path), validate_content)
            with write_atomically(directory / file.name) as partial_path:
                shutil.copyfile(path, partial_path)
            _record_checksum(file, directory / file.name)
            installed.append(file)
    return installed


def _identify_file(path: Path) -> PublishedFile | None:
    files = [variant for file in list_published_files() for variant in file.variants]
    name_matches = (
        file for file in files if path.name in (file.name, file.urls[-1].rsplit("/", 1)[1])
    )
    return next(name_matches, None) or next(
        (file for file in files if file.checksums and file.matches_checksum(path)), None
    )


def _register_existing_file(
    file: PublishedFile, path: Path, validate_content: ContentValidator
) -> bool:
    """Record the checksum of a file copied manually to `path`, and return whether it is valid."""
    if _get_checksum_path(path).exists():  # the file has been modified since it was fetched
        return False
    try:
        _verify_file(file, path, str(path), validate_content)
    except DataError:
        return False
    _record_checksum(file, path)
    return True


def _download_first_valid(urls: Sequence[str], download_url: Callable[[str], Path]) -> Path:
    for url in urls[:-1]:
        try:
            return download_url(url)
        except _HostUnreachableError:
            raise
        except DataError:
            continue
    return download_url(urls[-1])


def _download_with_retries(
    file: PublishedFile,
    url: str,
    partial_path: Path,
    validate_content: ContentValidator,
    timeout: float,
    progress: ProgressCallback | None,
) -> None:
    failure_count, failure_reason, error_type = 0, "", DataError
    while failure_count < MAX_ATTEMPTS:
        existing_bytes = partial_path.stat().st_size if partial_path.exists() else 0
        try:
            _resume_download(url, partial_path, existing_bytes, timeout, progress)
            _verify_file(file, partial_path, url, validate_content)
            return
        except DataError:
            partial_path.unlink()
            if not existing_bytes:  # a complete download is invalid, so a retry will not help
                raise
            failure_count += 1
        except requests.HTTPError as error:
            assert error.response is not None
            error_type = DataError
            failure_reason = f"the server returned HTTP {error.response.status_code}"
            failure_count += 1 if error.response.status_code >= 500 else MAX_ATTEMPTS
        except requests.RequestException as error:
            error_type = _HostUnreachableError
            failure_reason = (
                "the connection failed"
                if not isinstance(error, requests.Timeout)
                else f"it timed out after {timeout:g} s"
            )
            failure_count += (
                0 if partial_path.exists() and partial_path.stat().st_size > existing_bytes else 1
            )
    raise error_type(
        f"{url}: could not be downloaded ({failure_reason}). Run fetch again to resume, "
        "or download it manually and run `gambas-tools fetch --from FILE`."
    )


def _resume_download(
    url: str,
    partial_path: Path,
    existing_bytes: int,
    timeout: float,
    progress: ProgressCallback | None,
) -> None:
    headers = {"Accept-Encoding": "identity"} | (
        {"Range": f"bytes={existing_bytes}-"} if existing_bytes else {}
    )
    with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
        if existing_bytes and response.status_code == requests.codes.range_not_satisfiable:
            return
        response.raise_for_status()
        downloaded_bytes = (
            existing_bytes if response.status_code == requests.codes.partial_content else 0
        )
        content_length = response.headers.get("Content-Length", "")
        total_bytes = downloaded_bytes + int(content_length) if content_length.isdigit() else None
        with partial_path.open("r+b" if existing_bytes else "wb") as target:
            target.seek(downloaded_bytes)
            for chunk in response.iter_content(2**16):
                downloaded_bytes += target.write(chunk)
                if progress:
                    progress(downloaded_bytes, total_bytes)
            target.truncate()


def _verify_file(
    file: PublishedFile, path: Path, origin: str, validate_content: ContentValidator
) -> None:
    if not file.matches_checksum(path):
        raise DataError(
            f"{origin}: is not the published {file.name}: its checksum differs from "
            f"{' and '.join(file.checksums)}. Download it again from {file.urls[0]}"
        )
    try:
        validate_content(file, path)
    except DataError as error:
        raise DataError(str(error).replace(str(path), origin)) from error


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _record_checksum(file: PublishedFile, path: Path) -> None:
    if not file.checksums:
        write_text(_get_checksum_path(path), f"{hash_file(path)}  {path.name}\n")
