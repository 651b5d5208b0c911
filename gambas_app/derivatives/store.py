"""Step records: how `participant`, `group`, `train` and `template` all reuse derivatives.

Nipype's own cache lives in the work directory, so it cannot tell a second array job, or a run on
a copied study, that a derivative exists. Each derivative has a record beside it instead.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from gambas_app.bids.results import RESULT_FILENAME, SYNTHSEG_SUFFIX
from gambas_app.derivatives.integrity import is_complete_file
from gambas_app.errors import DataError
from gambas_app.files import (
    hash_file,
    hash_values,
    lock_file,
    remove_partial_files,
    sync_file,
    write_atomically,
)
from gambas_app.versions import StepKind, get_step_version

_RECORD_SUFFIX = ".stage.json"


@dataclass(frozen=True)
class Step:
    """One planned computation. Two steps with the same `key` give the same derivatives."""

    kind: StepKind
    label: str  # tells steps of one kind apart, such as the method whose image is segmented
    key: str
    upstream: Mapping[str, str | None] = field(default_factory=dict)  # keys; None if it failed
    input_hashes: Mapping[Path, str] = field(default_factory=dict)  # of files that no step made

    @property
    def name(self) -> str:
        """The name of the step's record."""
        return get_step_name(self.kind, self.label)

    @property
    def method(self) -> str:
        """The method whose image the step concerns, or "" if there is none."""
        return self.label.removesuffix(SYNTHSEG_SUFFIX)


def get_step_name(kind: StepKind, label: str = "") -> str:
    """Return the name of the step of `kind` and `label`."""
    return f"{kind}-{label}" if label else str(kind)


def compute_cache_key(parameters: str, upstream: Mapping[str, str | None]) -> str:
    """Return a step's key, from the hash of its own `parameters` and its `upstream` keys."""
    return hash_values(parameters, upstream)


class StepMetadata(BaseModel):
    """What a step returns besides images."""

    flags: dict[str, str] = {}
    values: dict[str, Any] = {}


class StepRecord(StepMetadata):
    """The stored record of a finished step. The defaults read the records of release 0.1.0."""

    fingerprint: str  # the step's key
    version: int = 1  # of the algorithm
    upstream: dict[str, str | None] = {}
    inputs: dict[str, str] = {}  # the SHA-256 of each input, by file name
    files: list[str] = []  # relative to the output directory
    sizes: dict[str, int] = {}  # of those files, in bytes


class StepOutput(NamedTuple):
    """A finished `step`, with the `contents` of its files by destination."""

    step: Step
    metadata: StepMetadata
    contents: Mapping[Path, bytes]


@dataclass(frozen=True)
class DerivativeStore:
    """The records in `record_directory`, and the files in `output_directory` that they list."""

    output_directory: Path
    record_directory: Path

    def get_record_path(self, name: str) -> Path:
        """Return the record file of the step called `name`."""
        return self.record_directory / f"{name}{_RECORD_SUFFIX}"

    def lock_directory(self) -> AbstractContextManager[None]:
        """Return the lock that every writer of this store holds."""
        return lock_file(self.record_directory / "records")

    def read_record(self, name: str) -> StepRecord | None:
        """Return the record of the step called `name`; None if it is absent or damaged."""
        try:
            record = _StoredRecord.model_validate_json(self.get_record_path(name).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return None if record.error else record

    def read_records(self) -> dict[str, StepRecord]:
        """Return every valid record, by step name."""
        paths = sorted(self.record_directory.glob(f"[!.]*{_RECORD_SUFFIX}"))
        names = (path.name.removesuffix(_RECORD_SUFFIX) for path in paths)
        return {name: record for name in names if (record := self.read_record(name))}

    def find_damaged_file(self, record: StepRecord) -> Path | None:
        """Return the first file of `record` that is missing or truncated."""
        for name in record.files:
            if not is_complete_file(self.output_directory / name, record.sizes.get(name)):
                return self.output_directory / name
        return None

    def commit_outputs(self, outputs: Sequence[StepOutput]) -> None:
        """Replace the files and records of the steps in `outputs`. The caller holds the lock.

        Nothing is replaced until every new file is on disk. The old records go first and the new
        ones come last, so that no interruption leaves a record beside another run's files.
        """
        contents: dict[Path, bytes] = {}
        for output in outputs:
            record_text = self._make_record(output).model_dump_json(indent=1)
            contents[self.get_record_path(output.step.name)] = record_text.encode()
        for output in outputs:
            contents |= output.contents
        with ExitStack() as renames:  # in reverse order of entry
            for path, content in contents.items():
                remove_partial_files(path)
                partial_path = renames.enter_context(write_atomically(path))
                partial_path.write_bytes(content)
                sync_file(partial_path)
            for output in outputs:
                self.remove_step(output.step.name, keep=contents)

    def remove_step(self, name: str, keep: Iterable[Path] = ()) -> None:
        """Delete the record of the step called `name`, and its files except those in `keep`."""
        record, root = self.read_record(name), self.output_directory
        for path in {root / file for file in record.files} - set(keep) if record else ():
            if path.parent.resolve().is_relative_to(root.resolve()):
                path.unlink(missing_ok=True)
        self.get_record_path(name).unlink(missing_ok=True)

    def check_inputs(self, step: Step, pending: Mapping[str, str]) -> None:
        """Raise `DataError` unless `step`'s inputs are still those that its key stands for.

        `pending` holds the keys of steps that are about to be committed with it.
        """
        for path, expected_hash in step.input_hashes.items():
            if hash_file(path) != expected_hash:
                raise DataError(f"{path}: changed during the run. Run the same command again.")
        for name, key in step.upstream.items():
            record = self.read_record(name)
            if key and key != pending.get(name, record and record.fingerprint):
                raise DataError(
                    f"{self.get_record_path(name)}: was replaced by a job with other inputs. "
                    "Run the same command again."
                )

    def _make_record(self, output: StepOutput) -> StepRecord:
        step = output.step
        sizes = {
            path.relative_to(self.output_directory).as_posix(): len(content)
            for path, content in output.contents.items()
        }
        return StepRecord(
            flags=output.metadata.flags,
            values=output.metadata.values,
            fingerprint=step.key,
            version=get_step_version(step.kind),
            upstream=dict(step.upstream),
            inputs={path.name: digest for path, digest in step.input_hashes.items()},
            files=list(sizes),
            # A result's status may change in place, so it is checked by its format.
            sizes={
                name: size for name, size in sizes.items() if not name.endswith(RESULT_FILENAME)
            },
        )


class _StoredRecord(StepRecord):
    error: str | None = None  # release 0.1.0 also wrote records for failed and running steps


def collect_derivatives(store: DerivativeStore, steps: Iterable[Step]) -> dict[str, StepRecord]:
    """Return the records in `store` that match `steps` and whose files are intact, by step name."""
    return {
        step.name: record
        for step in steps
        if (record := store.read_record(step.name))
        and (record.fingerprint, record.version) == (step.key, get_step_version(step.kind))
        and not store.find_damaged_file(record)
    }


def select_consistent_records(records: Mapping[str, StepRecord]) -> dict[str, StepRecord]:
    """Return `records` without those made, directly or not, from a record that has changed."""
    consistent = {
        name: record
        for name, record in records.items()
        if all(
            key == (records[parent].fingerprint if parent in records else None)
            for parent, key in record.upstream.items()
            if key
        )
    }
    return consistent if len(consistent) == len(records) else select_consistent_records(consistent)
