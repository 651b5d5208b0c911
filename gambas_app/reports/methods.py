"""The methods text of a scan or a study, for the pages and as Markdown with BibTeX."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from gambas_app.bids.results import ScanResult
from gambas_app.imaging import qc_thresholds
from gambas_app.reports.references import REFERENCES, Reference

_CITATION_PATTERN = re.compile(r"\[@(\w+)\]")
_MARKDOWN_PATTERN = re.compile(r"[\\`*_\[\]<>&$@~^|]")
_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__),
    undefined=StrictUndefined,
    finalize=lambda value: _MARKDOWN_PATTERN.sub(r"\\\g<0>", " ".join(str(value).split())),
)


class MethodsText(NamedTuple):
    """Paragraphs of Pandoc Markdown, whose only markup is citations and escapes."""

    markdown: str

    def select_references(self) -> dict[str, Reference]:
        """Return the cited works, by key."""
        return {key: REFERENCES[key] for key in _CITATION_PATTERN.findall(self.markdown)}

    def format_bibtex(self) -> str:
        """Return the .bib file of the cited works."""
        return "\n".join(each.format_bibtex(key) for key, each in self.select_references().items())

    def list_paragraphs(self) -> list[str]:
        """Return plain text, with citations by author and year."""
        text = _CITATION_PATTERN.sub(
            lambda match: f"({REFERENCES[match[1]].short_authors}, {REFERENCES[match[1]].year})",
            self.markdown,
        )
        return re.sub(r"\\(.)", r"\1", text).split("\n\n")


def describe_methods(
    results: Sequence[ScanResult], study: dict[str, Any] | None = None
) -> MethodsText:
    """Describe how one model's `results` were made, and the group level's facts in `study`."""
    labelings = [labeling for result in results for labeling in result.list_labelings()]
    text = _ENVIRONMENT.get_template("methods.md").render(
        provenance=results[0].provenance,
        templates=sorted({result.provenance["template"].split(",")[0] for result in results}),
        segmenters={labeling.result.segmenter for labeling in labelings},
        is_fused=any(result.fused_with for result in results),
        has_image_scores=any(m.image_scores for r in results for m in r.methods.values()),
        has_label_scores=any(labeling.result.label_scores for labeling in labelings),
        thresholds=qc_thresholds,
        study=study,
    )
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("{paragraph}"))
    return MethodsText("\n\n".join(filter(None, paragraphs)))
