"""The `gambas-tools fetch` command."""

from argparse import Namespace
from pathlib import Path

from gambas_app.assets import published
from gambas_app.assets.fetch import download_file, install_local_files, is_installed
from gambas_app.cli.progress import ProgressBar, console
from gambas_app.errors import DataError

_SYNTHSEG_FALLBACK_NOTICE = (
    "SynthSeg 1.0 will be used instead of 2.0. It has no label for the CSF outside the brain, so "
    "total intracranial volume and all CSF will be n/a. To get 2.0, run fetch again before "
    "starting a study."
)
# `--from` identifies this file only by its name, which a user's checkpoint may share.
_RELEASE_NOTICE = (
    "It will run as the authors' release v1.0, which has no published checksum. If it is another "
    "checkpoint, delete it there and use --model FILE with --mamba-readout."
)


def run_fetch(arguments: Namespace) -> int:
    """List, install or download the files selected by `arguments`, and return the exit code."""
    directory = arguments.dest or published.get_home_directory()
    files = [
        file
        for file in published.list_published_files()
        if file.component in (arguments.only or [file.component])
    ]
    if arguments.list:
        _print_statuses(files, directory)
        return 0
    if arguments.local_paths:
        for file in install_local_files(arguments.local_paths, directory, _validate_content):
            console.print(f"Installed {directory / file.name}")
            if file is published.GAMBAS_WEIGHTS:
                console.print(_RELEASE_NOTICE)
        return 0

    missing_files = [file for file in files if not _fetch_file(file, directory, arguments)]
    console.print(f"{len(files) - len(missing_files)} of {len(files)} files are in {directory}.")
    # A component that --only names is required.
    optional_components = {} if arguments.only else published.OPTIONAL_COMPONENTS
    missing_components = {file.component for file in missing_files}
    for component, purpose in optional_components.items():
        if component in missing_components:
            console.print(f"The optional {component} is missing. Only {purpose} needs it.")
    if arguments.dest:
        console.print(
            "Copy that directory to the offline machine, and set GAMBAS_HOME to it there."
        )
    return DataError.exit_code if missing_components - optional_components.keys() else 0


def _fetch_file(file: published.PublishedFile, directory: Path, arguments: Namespace) -> bool:
    """Download `file`, or else its fallback, and return whether either is in `directory`."""
    for variant in file.variants:
        try:
            with ProgressBar(variant.name) as progress_bar:
                download_file(
                    variant,
                    directory,
                    _validate_content,
                    mirror=arguments.mirror,
                    timeout=arguments.timeout,
                    progress=progress_bar.update,
                )
        except DataError as error:
            console.print(str(error))
            continue
        console.print(f"Verified {variant.name}")
        if variant is not file:
            console.print(_SYNTHSEG_FALLBACK_NOTICE)
        return True
    return False


def _print_statuses(files: list[published.PublishedFile], directory: Path) -> None:
    print(f"In {directory}:")
    for file in files:
        for variant in file.variants:
            exists = (directory / variant.name).exists()
            is_verified = is_installed(variant, directory)
            status = "installed" if is_verified else "unverified" if exists else "missing"
            note = "" if variant is file else f" (fallback for {file.name})"
            print(f"{status:<11}{variant.component:<16}{variant.name}{note}")
            if is_verified:
                break
            print(f"{'':<27}{variant.urls[0]}")


def _validate_content(file: published.PublishedFile, path: Path) -> None:
    """Load a weights file that has no published checksum, to verify its keys and shapes."""
    if file is published.GAMBAS_WEIGHTS:
        from gambas_app.networks.model_info import PUBLISHED_INFO
        from gambas_app.networks.weights import load_generator

        load_generator(path, PUBLISHED_INFO)
    elif file is published.VIT:
        from gambas_app.networks.resvit import load_imagenet_transformer

        load_imagenet_transformer(path)
