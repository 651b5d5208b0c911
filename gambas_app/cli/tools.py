"""`gambas-tools`: single files, simulated studies, and fetching the published models."""

import argparse
import json
import os
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gambas_app
from gambas_app.cli import common, importing
from gambas_app.cli.common import parse_non_negative_float, parse_path, parse_positive_int
from gambas_app.errors import FlagWarning, UsageError

FETCH_PARTS = ("gambas", "synthseg", "synthseg-robust", "templates", "lpips", "resvit")
_DEFAULT_AGES = (2.0, 9.0, 24.0)
_DEMO_STUDY = {"ages": [0.0, 1.0], "visits": 2}

# Commands import what they run only when they run, so that `--help` is quick.


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `gambas-tools`."""
    parser = common.Parser(
        prog="gambas-tools",
        description="Single files, simulated studies, and the published models.",
    )
    common.add_version(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(function: Any) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            function.__name__.removeprefix("run_"),
            help=function.__doc__,
            description=function.__doc__,
        )
        subparser.set_defaults(command=function)
        return subparser

    importing.add_import_options(add_command(run_import))

    subparser = add_command(run_fetch)
    subparser.add_argument("--only", nargs="+", choices=FETCH_PARTS, help="only these parts")
    subparser.add_argument(
        "--dest", type=parse_path, metavar="DIR", help="fill this directory, not GAMBAS_HOME"
    )
    subparser.add_argument(
        "--from",
        dest="local_paths",
        type=parse_path,
        nargs="+",
        metavar="PATH",
        help="install files, or directories of them, downloaded by hand",
    )
    subparser.add_argument(
        "--mirror", metavar="URL", help="a server that holds a copy of a filled directory"
    )
    subparser.add_argument(
        "--timeout",
        type=parse_positive_int,
        default=30,
        metavar="SECONDS",
        help="of a silent server",
    )
    subparser.add_argument(
        "--list", action="store_true", help="show what is installed, and where the rest comes from"
    )

    for function in (run_demo, run_simulate):
        subparser = add_command(function)
        subparser.add_argument("directory", type=parse_path, metavar="DIRECTORY")
        subparser.add_argument(
            "--subjects",
            type=parse_positive_int,
            help="how many children (default: 3; for demo, 2 with two visits each)",
        )
        subparser.add_argument(
            "--visits",
            type=parse_positive_int,
            help="of each child, 4 months apart; only the first has a high-field scan",
        )
        subparser.add_argument(
            "--ages",
            type=parse_non_negative_float,
            nargs="+",
            metavar="MONTHS",
            help="their ages, used in turn",
        )
        subparser.add_argument(
            "--planes",
            nargs="+",
            choices=("axial", "coronal", "sagittal"),
            default=["axial"],
            help="of the low-field scans",
        )
        subparser.add_argument(
            "--label-maps",
            type=parse_path,
            nargs="+",
            default=[],
            metavar="FILE",
            help="whole-head label maps to use, not the atlas",
        )
        subparser.add_argument(
            "--high-field",
            type=parse_path,
            nargs="+",
            default=[],
            metavar="FILE",
            help="real T2w scans to make low-field ones from",
        )
        subparser.add_argument(
            "--lesions", type=parse_positive_int, default=0, help="in each simulated head"
        )
        subparser.add_argument("--seed", type=int, default=0)

    enhance_parser, segment_parser = add_command(run_enhance), add_command(run_segment)
    for subparser in (enhance_parser, segment_parser):
        subparser.add_argument("input", type=parse_path)
        subparser.add_argument("output", type=parse_path)
        subparser.add_argument(
            "--overwrite", action="store_true", help="replace output files that exist"
        )
        subparser.add_argument(
            "--age-months",
            type=float,
            help="from term, so negative before it; default: judged from the size of the head",
        )
        common.add_device_options(subparser)
    common.add_model_options(enhance_parser)
    enhance_parser.add_argument("--no-register", action="store_true", help="keep the head's pose")
    enhance_parser.add_argument(
        "--as-is", action="store_true", help="the input is on the model's grid: feed it as stored"
    )
    common.add_segmenter_options(segment_parser, common.SEGMENTERS[:-1])
    segment_parser.add_argument(
        "--fast", action="store_true", help="SynthSeg without its left-right flipped pass"
    )
    segment_parser.add_argument(
        "--volumes", type=parse_path, metavar="FILE", help="also write the volumes, as TSV"
    )

    subparser = add_command(run_score)
    subparser.add_argument("image", type=parse_path)
    subparser.add_argument("truth", type=parse_path)
    subparser.add_argument("--mask", type=parse_path, help="score only inside it")
    kind = subparser.add_mutually_exclusive_group()
    kind.add_argument("--labels", action="store_const", const=True, help="they are label maps")
    kind.add_argument(
        "--images", action="store_const", const=False, dest="labels", help="they are images"
    )
    return parser


def run_import(arguments: Namespace) -> int:
    """Convert DICOM, or a Flywheel export, to BIDS under study IDs."""
    return importing.run_import(arguments)


def run_fetch(arguments: Namespace) -> int:
    """Download and verify the published models: the only use of the network."""
    from gambas_app.cli import fetch

    return fetch.run_fetch(arguments)


def run_simulate(arguments: Namespace) -> int:
    """Write a simulated paired study as BIDS."""
    from gambas_app.anatomy.atlas import load_atlas_label_map
    from gambas_app.anatomy.label_maps import load_label_map
    from gambas_app.cli.progress import ProgressBar, console
    from gambas_app.imaging.loading import open_image
    from gambas_app.imaging.scan import read_scan
    from gambas_app.simulation.study import write_study

    if arguments.high_field and not arguments.ages:
        raise UsageError("--high-field needs --ages: the real ages of those scans, in months.")
    if arguments.high_field and (arguments.visits or 1) > 1:
        raise UsageError("--visits cannot age the heads of --high-field. Omit one of the two.")
    sources: list[Any] = [
        *map(load_label_map, arguments.label_maps),
        *(read_scan(open_image(path)).volume for path in arguments.high_field),
    ]
    count = arguments.subjects or len(arguments.ages or sources or _DEFAULT_AGES)
    spread_ages = [round(1 + 35 * (index / max(count - 1, 1)) ** 1.5, 1) for index in range(count)]
    ages = arguments.ages or (_DEFAULT_AGES if count <= len(_DEFAULT_AGES) else spread_ages)
    with ProgressBar("Simulating") as bar:
        write_study(
            arguments.directory,
            sources or [load_atlas_label_map()],
            [ages[index % len(ages)] for index in range(count)],
            planes=arguments.planes,
            lesions=arguments.lesions,
            visit_count=arguments.visits or 1,
            seed=abs(arguments.seed),
            progress=bar.update,
        )
    console.print(f"Simulated study: {arguments.directory}")
    return 0


def run_demo(arguments: Namespace) -> int:
    """Simulate a small paired study in DIRECTORY/bids, and process it into DIRECTORY/derivatives."""
    from gambas_app.cli import bids
    from gambas_app.simulation.study import is_simulated

    dataset, output_directory = arguments.directory / "bids", arguments.directory / "derivatives"
    if not is_simulated(dataset):
        choices = ("subjects", "ages", "visits", "label_maps", "high_field")
        defaults = {} if any(vars(arguments)[name] for name in choices) else _DEMO_STUDY
        run_simulate(Namespace(**vars(arguments) | defaults | {"directory": dataset}))
    levels = (
        bids.build_parser().parse_args([str(dataset), str(output_directory), level])
        for level in ("participant", "group")
    )
    return max(map(bids.run_level, levels))


def run_enhance(arguments: Namespace) -> int:
    """Register, enhance and check one low-field T2w file."""
    from gambas_app.cli.progress import ProgressBar, console
    from gambas_app.enhancement.models import STARTER_ADVICE

    image = _open_input(arguments)
    with (
        warnings.catch_warnings(action="ignore", category=FlagWarning),
        ProgressBar("Enhancing") as bar,
    ):
        result = gambas_app.enhance(
            image,
            model=arguments.model,
            mamba_readout=arguments.mamba_readout,
            age_months=arguments.age_months,
            template=arguments.template,
            register=not arguments.no_register,
            as_is=arguments.as_is,
            tiling=arguments.tiling or "auto",
            engine=arguments.engine,
            device=arguments.device,
            progress=bar.update,
        )
    model = result.extra["model"]
    console.print(f"Model: {model}. {STARTER_ADVICE if model == 'starter' else ''}".strip())
    _save_output(result, arguments)
    return 0


def run_segment(arguments: Namespace) -> int:
    """Label the brain in one file."""
    from gambas_app.bids.tables import write_table
    from gambas_app.cli.progress import console

    image = _open_input(arguments, arguments.volumes)
    names = ("segmenter", "age_months", "synthseg_weights", "fast", "engine", "device")
    with warnings.catch_warnings(action="ignore", category=FlagWarning):
        result = gambas_app.segment(image, **{name: getattr(arguments, name) for name in names})
    console.print(f"Segmenter: {result.extra['segmenter']}.")
    _save_output(result, arguments)
    if arguments.volumes:
        rows = [
            {
                "region": name,
                "volume_ml": None if volume_mm3 is None else volume_mm3 / 1000,
                "flags": ", ".join(result.extra["flags"]),
            }
            for name, volume_mm3 in result.extra["volumes_mm3"].items()
        ]
        write_table(arguments.volumes, ["region", "volume_ml", "flags"], rows)
    return 0


def run_score(arguments: Namespace) -> int:
    """Print the metrics of two images, or two label maps, as JSON."""
    from gambas_app.imaging.loading import open_image

    mask = arguments.mask and open_image(arguments.mask)
    scores = gambas_app.score(
        open_image(arguments.image), open_image(arguments.truth), mask=mask, labels=arguments.labels
    )
    print(json.dumps(scores, indent=2))
    return 0


def _open_input(arguments: Namespace, table_path: Path | None = None) -> Any:
    """Return the input image, once the output image and `table_path` are known to be safe to write."""
    from gambas_app.files import check_writable
    from gambas_app.imaging.loading import check_image_name, open_image

    check_image_name(arguments.output)
    outputs = [arguments.output, *filter(None, [table_path])]
    resolved = [path.resolve() for path in (arguments.input, *outputs)]
    for path in outputs:
        if resolved.count(path.resolve()) > 1:
            raise UsageError(
                f"{path}: is given twice, and would be overwritten. Give another output file."
            )
        if os.path.lexists(path) and not arguments.overwrite:
            raise UsageError(
                f"{path}: exists. Give another output file, or --overwrite to replace it."
            )
    image = open_image(arguments.input)
    for path in outputs:
        check_writable(path.parent)
    return image


def _save_output(result: Any, arguments: Namespace) -> None:
    from gambas_app.cli.progress import console
    from gambas_app.imaging.loading import save_image

    save_image(result, arguments.output)
    for message in result.extra["flags"].values():
        console.print(f"flagged: {arguments.input}: {message}")
    console.print(f"Wrote {arguments.output}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `gambas-tools` with `argv`, and return its exit status."""
    return common.run_command(build_parser(), argv, lambda arguments: arguments.command(arguments))
