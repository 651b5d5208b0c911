"""How a newborn differs from the atlas in shape and T2w signal, as learnt from the dHCP template.

Both fields are in head coordinates: mm from the intracranial centroid, at an adult's size.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gambas_app.anatomy import growth
from gambas_app.assets.files import NEWBORN
from gambas_app.files import write_atomically
from gambas_app.imaging.volume import Volume


class NewbornFields(NamedTuple):
    """Two smooth fields on one grid, which is symmetric about x = 0."""

    displacement: Volume  # (i, j, k, 3), to the atlas with a newborn's tissue fractions
    log_signal: Volume  # of brain tissue, relative to `growth.get_t2w_intensities`


def save_newborn_fields(fields: NewbornFields, path: Path) -> None:
    """Write `fields` to `path`, in steps of 0.05 mm and 0.5 % so that they compress well."""
    with write_atomically(path) as temporary_path:
        np.savez_compressed(
            temporary_path,
            displacement=(np.rint(20 * fields.displacement.data) / 20).astype(np.float16),
            log_signal=(np.rint(200 * fields.log_signal.data) / 200).astype(np.float16),
            affine=fields.displacement.affine,
        )


@cache
def load_newborn_fields() -> NewbornFields:
    """Load the bundled fields."""
    with np.load(NEWBORN) as file:
        return NewbornFields(
            *(
                Volume(file[name].astype(np.float32), file["affine"])
                for name in NewbornFields._fields
            )
        )


def sample_newborn_signal(head_points: np.ndarray, age_months: float) -> np.ndarray:
    """Return the log ratio by which regional maturation scales the signal at `head_points`."""
    weight = np.float32(growth.get_newborn_weight(age_months))
    return weight * load_newborn_fields().log_signal.sample_at(head_points)
