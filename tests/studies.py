"""Run `gambas-bids` on a study in a directory, and read what it wrote."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gambas_app.bids.results import list_result_files, read_result
from gambas_app.cli import bids


@dataclass
class Study:
    """The dataset `root`/bids and its output directory `root`/out."""

    root: Path

    @property
    def dataset(self):
        return self.root / "bids"

    @property
    def output(self):
        return self.root / "out"

    def run_level(self, level, *options):
        """Run the analysis `level` with `options` in this process, and return its exit status."""
        return bids.main([str(self.dataset), str(self.output), level, *map(str, options)])

    def read_results(self):
        """Return each stored result, by the entities of its scan."""
        results = map(read_result, list_result_files(self.output))
        return {_get_entities(result.source): result for result in results}

    def read_table(self, name, directory=None):
        """Return the group table `name`, with the entities of each row's scan in `scan`."""
        table = pd.read_csv((directory or self.output) / f"group_{name}.tsv", sep="\t")
        if "source" in table:
            scans = table.source.fillna(table.participant_id).map(_get_entities)
            table = pd.concat([table, scans.rename("scan")], axis=1)
        return table

    def run_group(self, *options):
        """Run `group` with `options`, and return each scan's status."""
        assert self.run_level("group", *options) == 0
        return self.read_table("status").set_index("scan").status.to_dict()

    def stat_derivatives(self):
        """Return the inode and time of each derivative and figure, which any rewrite changes."""
        paths = [*self.output.glob("sub-*/**/anat/*"), *self.output.rglob("*.jpg")]
        return {
            path.name + path.parent.name: (path.stat().st_ino, path.stat().st_mtime_ns)
            for path in paths
        }


def _get_entities(source):
    return source.split("/")[-1].removesuffix("_T2w.nii.gz")
