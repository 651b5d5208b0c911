"""Our segmenters on real fetal, newborn and infant templates and simulated children, with their flags.

GAMBAS_TEST_DATA=... python benchmarks/segmenters.py DIRECTORY

Each scan goes through the default steps. DIRECTORY keeps the enhanced images, so that a second run
only labels them; empty it after a change to registration, enhancement or the simulator.
"""

import argparse
import pickle
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from label_scores import TISSUES, print_header, print_row, score_tissues
from standard import (
    get_data_path,
    load_reference,
    load_starter_enhancer,
    load_training_label_map,
    simulate_scan,
)

from gambas_app.anatomy.templates import STARTER
from gambas_app.anatomy.tissues import FREESURFER, Tissue
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.scan import CheckedScan
from gambas_app.processing.enhance import enhance_scan
from gambas_app.processing.preprocess import preprocess_scan
from gambas_app.processing.segment import segment_image
from gambas_app.segmentation.plausibility import find_disagreements
from gambas_app.segmentation.selection import resolve_segmenter
from gambas_app.simulation import scanner
from gambas_app.simulation.study import make_head_grid
from gambas_app.simulation.subject import SubjectParameters, render_head

# FreeSurfer's number for each label of a source.
SIMULATED_LABELS = np.array([FREESURFER.get(tissue, (0,))[0] for tissue in Tissue])
NEONATAL_LABELS = np.array([0, 24, 3, 3, 2, 2, 10, 10, 2, 4, 4, 24, 8, 8, 8, 16])
FETAL_LABELS = np.array([0, 2, 4, 8, 24, 3, 10, 16, 2])
TEMPORAL_NUCLEI = (17, 18, 53, 54)  # hippocampus and amygdala: cortex, where a source lacks them
LARGE_ERROR_PERCENT = 25  # a volume error that the checks on labels should find


def load_neonatal_average(age_months=0.0):
    """Return the average of real 64 mT newborns, its labels and `age_months`."""
    image, tissues = (
        load_volume(get_data_path(f"neonatal_64mT/average_{n}")) for n in ("T2w", "tissue")
    )
    return image, tissues.with_data(NEONATAL_LABELS[tissues.data.astype(int)]), age_months


def load_fetal_template(weeks):
    """Return a simulated scan of the fetal template at `weeks`, its labels and its age from term."""
    image, tissues = (
        load_volume(get_data_path(f"ventriculomegaly/ga{weeks}_{name}")).reorient()
        for name in ("T2w", "tissue")
    )
    labels = tissues.with_data(FETAL_LABELS[tissues.data.astype(int)])
    return simulate_scan(image), labels, (weeks - 40) * 7 / 30.44


def load_infant_template(age_months):
    """Return a simulated scan of a BCP template, SynthSeg 1.0's labels of it, and `age_months`."""
    image = load_reference(f"templates/bcp4d_{age_months}mo_T2w")
    weights = get_data_path("synthseg/synthseg_1.0", ".h5")
    labels = segment_image(image, resolve_segmenter("synthseg", weights), age_months).labels
    return simulate_scan(image), labels, age_months


def simulate_child(number, age_months, log_ventricle_ratio=None):
    """Return a 64 mT scan simulated from label map `number`, its labels and `age_months`."""
    rng = np.random.default_rng([number, age_months])
    subject, grid = SubjectParameters.draw_typical(rng, age_months), make_head_grid(age_months)
    if log_ventricle_ratio:
        shape = subject.shape.with_enlarged_ventricles(log_ventricle_ratio)
        subject = replace(subject, shape=shape, volume_ml=1.2 * subject.volume_ml)
        grid = make_head_grid(2 * age_months + 2)
    image, tissues = render_head(load_training_label_map(number), subject, grid)
    image = scanner.apply_low_field_contrast(scanner.apply_bias_field(image, rng, 0.04), rng)
    acquisition = scanner.Acquisition.draw_typical(rng)
    labels = tissues.with_data(SIMULATED_LABELS[tissues.data])
    return (
        scanner.simulate_acquisition(image, acquisition, scanner.FIELD_OF_VIEW_MM),
        labels.apply_transform(acquisition.get_pose(grid.center)),
        age_months,
    )


CASES = {
    "real neonatal average": [load_neonatal_average],
    "real neonatal average, no age": [partial(load_neonatal_average, None)],
    "real fetal templates": [partial(load_fetal_template, weeks) for weeks in (32, 34)],
    "real infant templates": [partial(load_infant_template, months) for months in (12, 24)],
    "simulated hydrocephalus": [
        partial(simulate_child, *each) for each in ((18, 0, 1.5), (19, 6, 2.6), (20, 12, 2.0))
    ],
    **{
        f"simulated, {age} months": [partial(simulate_child, n, age) for n in (18, 19, 20)]
        for age in (0, 3, 6, 12, 24)
    },
}


def prepare_case(load_case, path):
    """Return the images, labels, registration, age and flags of a case, which `path` caches."""
    if not path.exists():
        scan, labels, age_months = load_case()
        image, geometry, flags = preprocess_scan(CheckedScan(scan, {}), STARTER, age_months)
        enhanced = enhance_scan(scan, image, geometry, load_starter_enhancer())
        reference = labels.apply_transform(geometry.from_scan).resample_to(image.grid, "nearest")
        images = {"unenhanced": image, "enhanced": enhanced.image}
        case = (
            images,
            reference.data.astype(np.uint8),
            geometry.head,
            age_months,
            flags | enhanced.flags,
        )
        path.write_bytes(pickle.dumps(case))
    return pickle.loads(path.read_bytes())


def score_case(case, segmenter):
    """Yield (method, scores, flag codes, doubted tissue groups) for both images of `case`."""
    images, reference, head, age_months, _ = case
    results = {
        method: segment_image(image, resolve_segmenter(segmenter), age_months, head)
        for method, image in images.items()
    }
    disagreements = find_disagreements(*(result.labels.data for result in results.values()))
    for method, result in results.items():
        labels = result.labels.data
        if not np.isin(reference, TEMPORAL_NUCLEI).any():
            labels = np.where(np.isin(labels, TEMPORAL_NUCLEI), 3, labels)
        codes = result.flags.keys() - {"doubtful-volumes"}
        yield (
            method,
            score_tissues(labels, reference),
            codes,
            {*result.doubtful_regions, *disagreements},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--segmenters", nargs="*", default=["unet", "atlas"])
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    print_header("scans", "segmenter", "image")
    doubted = defaultdict(list)  # by segmenter, and whether a volume's error is large
    for name, loaders in CASES.items():
        scores, flags, fits = defaultdict(list), defaultdict(Counter), []
        for index, load_case in enumerate(loaders):
            case = prepare_case(load_case, arguments.directory / f"{name} {index}.pickle")
            _, _, head, _, scan_flags = case
            fits.append(f"{head.score:.2f} {' '.join(scan_flags)}".strip())
            # The simulator and the atlas share one model of growth, which would flatter the atlas.
            for segmenter in ("unet",) if name.endswith("months") else arguments.segmenters:
                for method, case_scores, codes, doubts in score_case(case, segmenter):
                    scores[segmenter, method].append(case_scores)
                    flags[segmenter, method].update([*codes, *doubts])
                    for tissue, error in zip(TISSUES, case_scores[1], strict=True):
                        is_large = abs(error) > LARGE_ERROR_PERCENT
                        doubted[segmenter, is_large].append(
                            tissue.removeprefix("lateral ") in doubts
                        )
        for key, each in scores.items():
            ventricle_errors = np.array(each)[:, 1, list(TISSUES).index("lateral ventricles")]
            listed_flags = ", ".join(f"{code} x{count}" for code, count in flags[key].items())
            print_row((name, *key), each, f"ventricles {ventricle_errors.round()}", listed_flags)
        print(f"Template fits and scan flags: {'; '.join(fits)}", flush=True)
    for (segmenter, is_large), each in sorted(doubted.items()):
        size = f"{'over' if is_large else 'within'} {LARGE_ERROR_PERCENT} %"
        print(f"{segmenter}, errors {size}: {sum(each)} of {len(each)} volumes doubted")


if __name__ == "__main__":
    main()
