"""The time of `group` on 1000 paired sessions in 25 sites, copied from one processed session.

    python benchmarks/group_scale.py [DIRECTORY]

DIRECTORY keeps the study for another run. The copies are hard links, so the inputs that `group`
hashes come from the page cache.
"""

import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase

import numpy as np
from timing import measure_command

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.anatomy.growth import get_typical_icv_ml
from gambas_app.bids.results import RESULT_FILENAME, ScanResult
from gambas_app.derivatives.jobs import hash_image_file
from gambas_app.derivatives.store import StepRecord, compute_cache_key
from gambas_app.simulation.study import write_study

SESSION_COUNT, SITE_COUNT = 1000, 25


def copy_subject(directory, label, edit_text):
    """Copy sub-01 of `directory` as `label`. `edit_text` maps a text file's name and content."""
    for path in (directory / "sub-01").rglob("[!.]*.*"):
        copy = directory / path.relative_to(directory).as_posix().replace("sub-01", label)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.name.endswith((".tsv", ".stage.json", RESULT_FILENAME)):
            copy.write_text(edit_text(path.name, path.read_text().replace("sub-01", label)))
        else:
            os.link(path, copy)


def perturb_result(result, age_months, rng):
    """Give `result` the age `age_months`, volumes for that age, and 3 % noise from `rng`."""
    result.subject = result.source.split("/")[0].removeprefix("sub-")
    result.age = replace(result.age, months=age_months, value=str(age_months))
    size = get_typical_icv_ml(age_months) / get_typical_icv_ml(0) * rng.normal(1, 0.07)
    for method in result.methods.values():
        method.volumes_mm3 = {name: size * mm3 for name, mm3 in method.volumes_mm3.items()}
        for values in (
            method.volumes_mm3,
            *method.image_scores.values(),
            *method.label_scores.values(),
        ):
            values |= {
                name: value and value * rng.normal(1, 0.03) for name, value in values.items()
            }


def replicate_study(dataset, output_directory):
    """Grow the processed study in `dataset` and `output_directory` to `SESSION_COUNT` subjects."""
    record = StepRecord.model_validate_json(
        next(output_directory.rglob("align-highfield.stage.json")).read_bytes()
    )
    ((reference_name, digest),) = record.inputs.items()
    rng, rows = np.random.default_rng(0), []
    for index in range(2, SESSION_COUNT + 1):
        label, age_months = f"sub-{index:02}", round(36 * rng.random(), 2)
        parameters = hash_image_file(Path(reference_name.replace("sub-01", label)), digest)
        key = compute_cache_key(parameters, record.upstream)

        def edit_record(name, text, key=key, age_months=age_months):
            if name != RESULT_FILENAME:
                return text.replace(record.fingerprint, key)
            perturb_result(result := ScanResult.model_validate_json(text), age_months, rng)
            return result.to_text()

        copy_subject(dataset, label, lambda _, text: text)
        copy_subject(output_directory, label, edit_record)
        rows.append(
            f"{label}\t{age_months}\t{'FM'[index % 2]}\t{ascii_uppercase[index % SITE_COUNT]}\n"
        )
    with (dataset / "participants.tsv").open("a") as table:
        table.writelines(rows)


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(sys.argv[1] if sys.argv[1:] else temporary_directory)
        dataset, output_directory = directory / "bids", directory / "out"
        if not dataset.exists():
            write_study(dataset, [load_atlas_label_map()], [0])
            measure_command(dataset, output_directory, "participant")
            replicate_study(dataset, output_directory)
            time.sleep(60)  # `group` does not cache the hashes of newer files
        (output_directory / "records/hashes.json").unlink(missing_ok=True)
        for run in ("first", "second"):
            seconds, memory_gb = measure_command(dataset, output_directory, "group")
            done_count = (output_directory / "group_status.tsv").read_text().count("\tdone\t")
            print(f"{run} run, {done_count} sessions done: {seconds:.1f} s, {memory_gb:.2f} GB")


if __name__ == "__main__":
    main()
