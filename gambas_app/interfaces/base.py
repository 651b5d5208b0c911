"""What every interface shares: work files, and a record of its failure for the scheduler."""

import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from nipype.interfaces.base import (
    BaseInterfaceInputSpec,
    File,
    SimpleInterface,
    TraitedSpec,
    isdefined,
    traits,
)
from pydantic import BaseModel

from gambas_app.derivatives.store import StepMetadata
from gambas_app.errors import GambasError, WriteError
from gambas_app.files import read_json, write_text
from gambas_app.imaging.loading import make_nifti_image, make_quantized_image, save_image
from gambas_app.imaging.volume import Volume
from gambas_app.versions import StepKind, get_step_version

if TYPE_CHECKING:
    from gambas_app.processing.geometry import ScanGeometry

FAILURE_FILENAME = "failure.json"


class NodeFailure(BaseModel):
    """Why a node failed. Nipype passes on only a traceback, so the node's directory holds this."""

    message: str
    traceback: str | None = None  # of an unexpected exception
    is_write_error: bool = False  # it would hit every scan


class BaseStepInterface(SimpleInterface):
    """Runs `run_step`, and records a failure in the node's directory."""

    def run_step(self) -> None:
        """Compute the outputs into the current directory, and list them in `_results`."""
        raise NotImplementedError

    def get_input(self, name: str) -> Any:
        """Return the input called `name`; None if it is undefined."""
        value = getattr(self.inputs, name)
        return value if isdefined(value) else None

    def _run_interface(self, runtime: Any) -> Any:
        try:
            self.run_step()
        except Exception as error:
            failure = NodeFailure(message=str(error), is_write_error=isinstance(error, WriteError))
            if not isinstance(error, GambasError):
                failure = NodeFailure(
                    message=type(error).__name__, traceback=traceback.format_exc()
                )
            with suppress(OSError):  # the scheduler also finds a full disk in the traceback
                Path(runtime.cwd, FAILURE_FILENAME).write_text(failure.model_dump_json(), "utf-8")
            raise
        return runtime


class StepInputSpec(BaseInterfaceInputSpec):
    """Input files need not exist when they are set: the step reports a missing one by name."""

    version = traits.Int(desc="the algorithm's version, so that Nipype's cache follows it")
    num_threads = traits.Int(1, usedefault=True, nohash=True, desc="for torch")


class StepOutputSpec(TraitedSpec):
    """Every step has metadata. The record that a sink stores is a valid `metadata_file` too."""

    metadata_file = File(exists=True, desc="JSON with the step's QC `flags` and other `values`")


class StepInterface(BaseStepInterface):
    """One processing step of `kind`. It writes uncompressed files, in its own directory only."""

    kind: ClassVar[StepKind]

    def __init__(self, **inputs: Any) -> None:
        super().__init__(version=get_step_version(self.kind), **inputs)

    def _pre_run_hook(self, runtime: Any) -> Any:
        import torch

        torch.set_num_threads(self.inputs.num_threads)
        return runtime

    def get_output_path(self, field: str, extension: str) -> Path:
        """Return the path, with `extension`, that the output `field` will name."""
        path = Path(field.removesuffix("_file") + extension).absolute()
        self._results[field] = str(path)
        return path

    def save_image(self, field: str, volume: Volume) -> None:
        """Save `volume` as the output `field`, with floating-point voxels as scaled int16."""
        make_image = make_quantized_image if volume.data.dtype.kind == "f" else make_nifti_image
        save_image(make_image(volume), self.get_output_path(field, ".nii"))

    def save_metadata(self, flags: dict[str, str], **values: Any) -> None:
        """Save `flags` and `values` as the output `metadata_file`."""
        metadata = StepMetadata(flags=flags, values=values)
        write_text(
            self.get_output_path("metadata_file", ".json"), metadata.model_dump_json(indent=1)
        )


def read_metadata(path: str) -> StepMetadata:
    """Read a step's `metadata_file`, or its stored record, at `path`."""
    return StepMetadata.model_validate(read_json(Path(path)))


def read_geometry(path: str) -> "ScanGeometry":
    """Read the geometry in the preprocessing step's `metadata_file` at `path`."""
    from gambas_app.processing.geometry import ScanGeometry

    return ScanGeometry.from_json(read_metadata(path).values)
