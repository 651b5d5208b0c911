"""A commit to the derivative store is all or nothing."""

import errno
import os
from pathlib import Path

import pytest
from helpers import hash_directory

from gambas_app.derivatives import hash_cache
from gambas_app.derivatives.store import (
    DerivativeStore,
    Step,
    StepMetadata,
    StepOutput,
    collect_derivatives,
)
from gambas_app.errors import WriteError
from gambas_app.files import hash_file
from gambas_app.versions import StepKind


def commit_version(store, key):
    """Commit two steps whose files and keys are `key`, and return them."""
    steps = [Step(kind, "", key) for kind in (StepKind.PREPROCESS, StepKind.ENHANCE)]
    store.commit_outputs(
        [
            StepOutput(step, StepMetadata(), {store.output_directory / step.name: key.encode()})
            for step in steps
        ]
    )
    return steps


def fail_after_calls(monkeypatch, method, call_count, error):
    original, calls = getattr(Path, method), []

    def call_or_fail(*arguments):
        calls.append(None)
        if len(calls) > call_count:
            raise error
        return original(*arguments)

    monkeypatch.setattr(Path, method, call_or_fail)


@pytest.mark.parametrize("call_count", range(4))
def test_full_disk_replaces_nothing(tmp_path, monkeypatch, call_count):
    store = DerivativeStore(tmp_path, tmp_path / "records")
    commit_version(store, "old")
    before = hash_directory(tmp_path)
    fail_after_calls(monkeypatch, "write_bytes", call_count, OSError(errno.ENOSPC, "No space left"))
    with pytest.raises(WriteError, match="free space"):
        commit_version(store, "new")
    assert hash_directory(tmp_path) == before


@pytest.mark.parametrize("call_count", range(4))
def test_interrupted_commit_leaves_no_record_of_other_files(tmp_path, monkeypatch, call_count):
    store = DerivativeStore(tmp_path, tmp_path / "records")
    old_steps = commit_version(store, "old")
    fail_after_calls(monkeypatch, "replace", call_count, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        commit_version(store, "new")
    assert not collect_derivatives(store, old_steps)
    assert all((tmp_path / name).read_text() == "new" for name in store.read_records())
    assert all((tmp_path / step.name).exists() for step in old_steps)


def test_hash_cache_notices_rewrite_that_keeps_size_and_mtime(tmp_path, monkeypatch):
    path, cache_path = tmp_path / "scan", tmp_path / "records/hashes.json"

    def hash_with_cache():
        digest = (cache := hash_cache.HashCache(tmp_path)).hash_file(path)
        cache.save(cache.used)
        return digest

    path.write_text("one")
    assert hash_with_cache() == hash_file(path) and not cache_path.exists()  # too recent to trust
    monkeypatch.setattr(hash_cache, "_MIN_AGE_SECONDS", -1)
    first, stat = hash_with_cache(), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(hash_cache, "hash_file", None)
        assert hash_with_cache() == first
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert hash_with_cache() == hash_file(path) != first
