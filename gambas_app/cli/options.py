"""Turn the arguments of `gambas-bids` into a `RunConfig`."""

from argparse import Namespace

from gambas_app.config import RunConfig, Selection
from gambas_app.errors import UsageError
from gambas_app.resources import Resources


def build_config(arguments: Namespace) -> RunConfig:
    """Return the configuration that the parsed `arguments` describe."""
    selection = Selection(
        root=arguments.bids_dir,
        subjects=tuple(arguments.participant_label),
        sessions=tuple(arguments.session_label),
        filter_file=arguments.bids_filter_file,
        age_unit=arguments.age_unit,
        high_field_root=arguments.high_field_dir,
        pairs_file=arguments.pairs,
        max_gap_days=arguments.max_pair_gap,
    )
    return RunConfig(
        selection,
        arguments.output_dir,
        model=arguments.model,
        mamba_readout=arguments.mamba_readout,
        template=arguments.template,
        segmenter=arguments.segmenter,
        synthseg_weights=arguments.synthseg_weights,
        tiling=arguments.tiling,
        planes=arguments.planes,
        output_spaces=tuple(arguments.output_spaces),
        comparisons=dict(arguments.compare),
        engine=arguments.engine,
        device=arguments.device,
        resources=_build_resources(arguments),
    )


def _build_resources(arguments: Namespace) -> Resources:
    dataset, work_directory = arguments.bids_dir.resolve(), arguments.work_dir
    if work_directory:
        resolved = work_directory.resolve()
        if resolved.is_relative_to(dataset) and not resolved.is_relative_to(
            dataset / "derivatives"
        ):
            raise UsageError(
                f"{work_directory}: is inside the input dataset. Give a --work-dir outside it."
            )
    return Resources(
        arguments.nprocs,
        arguments.omp_nthreads,
        arguments.mem,
        work_directory,
        arguments.plugin,
        arguments.plugin_args,
    )
