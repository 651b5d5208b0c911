"""Write containers/boutiques.json from the parser of `gambas-bids`."""

import argparse
import json
from pathlib import Path
from typing import Any

from gambas_app import __version__, errors
from gambas_app.cli import common
from gambas_app.cli.bids import build_parser

DESCRIPTOR = Path(__file__).parents[1] / "containers/boutiques.json"
_NUMERIC_PARSERS = (int, common.parse_positive_int, common.parse_non_negative_float)
_OUTPUT_ARGUMENTS = ("output_dir", "work_dir")  # a Boutiques File must exist beforehand


def describe_action(action: argparse.Action) -> dict[str, Any]:
    """Return the Boutiques input that corresponds to the parser's `action`."""
    is_file = action.type is common.parse_path and action.dest not in _OUTPUT_ARGUMENTS
    value_type = "Number" if action.type in _NUMERIC_PARSERS else "File" if is_file else "String"
    entry: dict[str, Any] = {
        "id": action.dest,
        "name": action.dest.replace("_", " "),
        "description": action.help,
        "type": "Flag" if action.nargs == 0 else value_type,
        "value-key": f"[{action.dest.upper()}]",
        "optional": bool(action.option_strings),
    }
    if action.option_strings:
        entry["command-line-flag"] = next(
            flag for flag in action.option_strings if flag.startswith("--")
        )
    if action.nargs == "+":
        entry["list"] = True
    if action.choices:
        entry["value-choices"] = list(action.choices)
    if action.type in (int, common.parse_positive_int):
        entry["integer"] = True
    return entry


def build_descriptor() -> dict[str, Any]:
    """Return the Boutiques descriptor of `gambas-bids`."""
    parser = build_parser()
    inputs = [
        describe_action(action)
        for action in parser._actions
        if action.dest not in ("help", "version")
    ]
    error_types = sorted(errors.GambasError.__subclasses__(), key=lambda error: error.exit_code)
    return {
        "name": parser.prog,
        "description": parser.description,
        "tool-version": __version__,
        "schema-version": "0.5",
        "command-line": " ".join([parser.prog, *(entry["value-key"] for entry in inputs)]),
        "inputs": inputs,
        "output-files": [
            {"id": "derivatives", "name": "derivatives", "path-template": "[OUTPUT_DIR]"}
        ],
        "error-codes": [
            {"code": error.exit_code, "description": error.__doc__} for error in error_types
        ],
        "tags": {"application-type": "bids", "domain": ["neuroimaging", "mri"]},
    }


if __name__ == "__main__":
    DESCRIPTOR.write_text(json.dumps(build_descriptor(), indent=2) + "\n")
