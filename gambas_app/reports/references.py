"""The works that the methods text cites."""

from typing import NamedTuple


class Reference(NamedTuple):
    """A work by `authors` (surnames; "others" stands for the rest), with more BibTeX `fields`."""

    authors: str  # joined by " and ", as in BibTeX
    year: int
    title: str
    venue: str
    fields: dict[str, str]
    kind: str = "article"

    @property
    def short_authors(self) -> str:
        """The authors as a citation gives them, such as "Billot et al."."""
        surnames = [name.partition(",")[0] for name in self.authors.split(" and ")]
        is_many = len(surnames) > 2 or "others" in surnames
        return f"{surnames[0]} et al." if is_many else " and ".join(surnames)

    def format_bibtex(self, key: str) -> str:
        """Return the BibTeX entry named `key`."""
        fields = {
            "author": self.authors,
            "title": f"{{{self.title}}}",
            "journal" if self.kind == "article" else "booktitle": self.venue,
            "year": self.year,
        } | self.fields
        lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
        return f"@{self.kind}{{{key},\n{lines}}}\n"


REFERENCES = {
    "nipype": Reference(
        "Gorgolewski, K. and Burns, C. D. and Madison, C. and Clark, D. and Halchenko, Y. O. and "
        "Waskom, M. L. and Ghosh, S. S.",
        2011,
        "Nipype: a flexible, lightweight and extensible neuroimaging data processing framework in Python",
        "Frontiers in Neuroinformatics",
        {"volume": "5", "pages": "13", "doi": "10.3389/fninf.2011.00013"},
    ),
    "ants": Reference(
        "Avants, B. B. and Tustison, N. J. and Song, G. and Cook, P. A. and Klein, A. and Gee, J. C.",
        2011,
        "A reproducible evaluation of ANTs similarity metric performance in brain image registration",
        "NeuroImage",
        {"volume": "54", "pages": "2033--2044", "doi": "10.1016/j.neuroimage.2010.09.025"},
    ),
    "gambas": Reference(
        "Baljer, L. and Briski, U. and Leech, R. and Bourke, N. J. and Donald, K. A. and "
        "Bradford, L. E. and others",
        2025,
        "GAMBAS: Generalised-Hilbert Mamba for Super-resolution of Paediatric Ultra-Low-Field MRI",
        "Medical Imaging with Deep Learning",
        {"url": "https://arxiv.org/abs/2504.04523"},
        "inproceedings",
    ),
    "synthseg": Reference(
        "Billot, B. and Greve, D. N. and Puonti, O. and Thielscher, A. and Van Leemput, K. and "
        "Fischl, B. and Dalca, A. V. and Iglesias, J. E.",
        2023,
        "SynthSeg: Segmentation of brain MRI scans of any contrast and resolution without retraining",
        "Medical Image Analysis",
        {"volume": "86", "pages": "102789", "doi": "10.1016/j.media.2023.102789"},
    ),
    "dhcp": Reference(
        "Schuh, A. and others",
        2018,
        "Unbiased construction of a temporally consistent morphological atlas of neonatal brain development",
        "bioRxiv",
        {"doi": "10.1101/251512"},
    ),
    "ssim": Reference(
        "Wang, Z. and Bovik, A. C. and Sheikh, H. R. and Simoncelli, E. P.",
        2004,
        "Image quality assessment: from error visibility to structural similarity",
        "IEEE Transactions on Image Processing",
        {"volume": "13", "pages": "600--612", "doi": "10.1109/TIP.2003.819861"},
    ),
    "statsmodels": Reference(
        "Seabold, S. and Perktold, J.",
        2010,
        "statsmodels: Econometric and statistical modeling with Python",
        "Proceedings of the 9th Python in Science Conference",
        {},
        "inproceedings",
    ),
    "holm": Reference(
        "Holm, S.",
        1979,
        "A simple sequentially rejective multiple test procedure",
        "Scandinavian Journal of Statistics",
        {"volume": "6", "pages": "65--70"},
    ),
}
