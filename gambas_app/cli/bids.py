"""`gambas-bids`: its arguments. The levels themselves are imported only when one runs."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

from gambas_app.cli import common
from gambas_app.cli.common import parse_non_negative_float, parse_path, parse_positive_int
from gambas_app.errors import UsageError

LEVELS = ("participant", "group", "train", "template")
# Every level takes the options that are not listed: the selection, and the limits on resources.
_LEVELS_BY_OPTION = {
    name: levels
    for levels, names in {
        ("participant",): "model tiling segmenter synthseg_weights output_spaces compare engine",
        ("group",): "group_by",
        ("train",): "config init name epochs patch_size width seed split label_maps ranks",
        ("template",): "age_bins",
        ("participant", "train"): "mamba_readout template planes device",
        ("participant", "group", "train"): "pairs max_pair_gap",
        ("participant", "train", "template"): "plugin plugin_args",
    }.items()
    for name in names.split()
}


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `gambas-bids`."""
    parser = common.Parser(
        prog="gambas-bids",
        description="Enhance, segment and score ultra-low-field T2w MRI of children. For research only.",
    )
    parser.add_argument(
        "bids_dir", type=parse_path, help="the BIDS dataset, which is never changed"
    )
    parser.add_argument("output_dir", type=parse_path, help="the directory for the derivatives")
    parser.add_argument(
        "analysis_level",
        choices=LEVELS,
        help="process each scan; summarise the study; train a model on its pairs; or build its templates",
    )
    common.add_version(parser)

    study = parser.add_argument_group("the study")
    for name, description in (
        ("participant", "subjects, with or without sub-"),
        ("session", "sessions"),
    ):
        study.add_argument(
            f"--{name}-label",
            f"--{name}_label",
            nargs="+",
            action="extend",
            default=[],
            metavar="LABEL",
            help=f"only these {description}",
        )
    study.add_argument(
        "--bids-filter-file",
        type=parse_path,
        metavar="FILE",
        help="JSON with entities under t2w, low_field or high_field",
    )
    study.add_argument(
        "--age-unit",
        choices=("days", "weeks", "months", "years"),
        help="of an age column that names none",
    )
    study.add_argument(
        "--high-field-dir",
        type=parse_path,
        metavar="DIR",
        help="a second BIDS dataset that holds the 3 T scans",
    )
    study.add_argument(
        "--pairs",
        type=parse_path,
        metavar="FILE",
        help="TSV with the columns low_field and high_field",
    )
    study.add_argument(
        "--max-pair-gap",
        type=parse_non_negative_float,
        metavar="DAYS",
        help="default: 14 under one year of age, 30 to five years, then 90",
    )
    study.add_argument("--dry-run", action="store_true", help="print the plan and write nothing")

    methods = parser.add_argument_group(
        "methods", "The first run records these, and later runs follow it."
    )
    common.add_model_options(methods)
    methods.add_argument(
        "--planes",
        choices=("axial", "all"),
        help="all fuses a session's planes first; the default for models trained on that",
    )
    common.add_segmenter_options(methods)

    outputs = parser.add_argument_group("outputs")
    outputs.add_argument(
        "--output-spaces",
        nargs="+",
        choices=("aligned", "orig"),
        default=["aligned"],
        help="orig also writes images that overlay the scan as acquired",
    )
    outputs.add_argument(
        "--compare",
        type=_parse_comparison,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=DIR",
        help="also score another tool's images",
    )
    outputs.add_argument(
        "--group-by",
        metavar="COLUMN",
        help="group: the column or sidecar field to compare by (default: site)",
    )
    outputs.add_argument(
        "--age-bins",
        type=parse_non_negative_float,
        nargs="+",
        metavar="MONTHS",
        help="template: the ages that separate one template from the next",
    )

    train = parser.add_argument_group("train")
    train.add_argument(
        "--config",
        metavar="RECIPE",
        help="a TOML file, or the name of a recipe in models/, such as finetune",
    )
    train.add_argument("--init", metavar="MODEL", help="fine-tune published, starter or a file")
    train.add_argument("--name", help="of the new model: letters and digits")
    train.add_argument("--epochs", type=parse_positive_int, help="override the recipe's epochs")
    train.add_argument(
        "--patch-size", type=parse_positive_int, help="override the recipe's patch size"
    )
    train.add_argument("--width", type=parse_positive_int, help="override the generator's width")
    train.add_argument("--seed", type=int, help="override the recipe's seed")
    train.add_argument(
        "--split",
        type=parse_path,
        metavar="FILE",
        help="TSV with the columns participant_id and split",
    )
    train.add_argument(
        "--label-maps",
        type=parse_path,
        metavar="DIR",
        help="whole-head label maps to simulate pairs from",
    )
    train.add_argument(
        "--ranks",
        type=parse_positive_int,
        default=1,
        metavar="N",
        help="data-parallel processes on this machine, one for each GPU (default: 1)",
    )

    machine = parser.add_argument_group(
        "the machine",
        "A GPU may compute in float16, which changes an image slightly; the rest change only rounding.",
    )
    common.add_device_options(machine)
    machine.add_argument(
        "--nprocs",
        "--n_cpus",
        type=parse_positive_int,
        help="cores in all (default: those allotted)",
    )
    machine.add_argument("--omp-nthreads", type=parse_positive_int, help="threads for each network")
    machine.add_argument(
        "--mem",
        "--mem_mb",
        type=common.parse_gigabytes,
        help="memory in all, such as 8G (default: that allotted)",
    )
    machine.add_argument(
        "-w",
        "--work-dir",
        type=parse_path,
        metavar="DIR",
        help="for the uncompressed files of scans in progress (default: a temporary directory)",
    )
    machine.add_argument(
        "--plugin", default="MultiProc", help="Nipype's back end, such as SLURM or SGE"
    )
    machine.add_argument(
        "--plugin-args", type=parse_path, metavar="FILE", help="JSON with the plugin's arguments"
    )
    return parser


def _parse_comparison(text: str) -> tuple[str, Path]:
    name, _, directory = text.partition("=")
    label = re.sub(r"[-_ ]", "", name)
    if not (label.isalnum() and label.isascii() and directory):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not NAME=DIR, with a name of letters and digits"
        )
    if not parse_path(directory).is_dir():
        raise argparse.ArgumentTypeError(f"{directory} is not a directory")
    return label, parse_path(directory)


def _check_level_options(arguments: argparse.Namespace) -> None:
    """Raise `UsageError` for an option that the analysis level would ignore."""
    level, parser = arguments.analysis_level, build_parser()
    for name, levels in _LEVELS_BY_OPTION.items():
        if level not in levels and getattr(arguments, name) != parser.get_default(name):
            remedy = (
                "Give --init to fine-tune a model"
                if (level, name) == ("train", "model")
                else "Omit it"
            )
            raise UsageError(
                f"--{name.replace('_', '-')} applies to {' and '.join(levels)}, not to {level}. {remedy}."
            )


def _check_cluster_device(arguments: argparse.Namespace) -> None:
    """Raise `UsageError` for a --device that the jobs of a cluster plugin cannot use."""
    is_cluster_run = arguments.analysis_level == "participant" and arguments.plugin != "MultiProc"
    if is_cluster_run and arguments.device not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"--device {arguments.device}: with --plugin {arguments.plugin}, the scheduler assigns "
            "each job's device. Use auto, cpu or cuda."
        )


def run_level(arguments: argparse.Namespace, argv: Sequence[str] = ()) -> int:
    """Run the analysis level in `arguments`, parsed from `argv`, and return its exit status."""
    _check_level_options(arguments)
    _check_cluster_device(arguments)
    if arguments.ranks > 1 and "LOCAL_RANK" not in os.environ:  # which torchrun sets in each rank
        from gambas_app.cli.ranks import launch_ranks

        return launch_ranks(arguments.ranks, argv)
    return import_module(f"gambas_app.cli.{arguments.analysis_level}").run_level(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `gambas-bids` with `argv`, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    return common.run_command(build_parser(), argv, partial(run_level, argv=argv))


if __name__ == "__main__":
    sys.exit(main())
