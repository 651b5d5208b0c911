"""The charts of the group and training pages, as PNG data URIs."""

import io
from collections.abc import Iterator, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gambas_app.bids.results import ENHANCED, HIGH_FIELD, UNENHANCED
from gambas_app.evaluation.group import get_method_sort_key
from gambas_app.evaluation.statistics import compute_agreement
from gambas_app.reports.pages import encode_data_uri, get_method_title

_METHOD_STYLES = {
    UNENHANCED: ("#D55E00", "o"),
    ENHANCED: ("#0072B2", "s"),
    HIGH_FIELD: ("#222222", "+"),
}
_COMPARISON_STYLES = (("#009E73", "^"), ("#CC79A7", "v"), ("#E69F00", "D"), ("#56B4E9", "x"))


def plot_against_age(panels: dict[str, pd.DataFrame], column: str) -> str:
    """Plot `column` against `age_months` by method, with one subplot per title in `panels`."""
    figure, axes = _create_subplots(len(panels))
    for ax, (title, table) in zip(axes, panels.items(), strict=True):
        for method, rows, color, marker in _group_by_method(table):
            ax.scatter(
                rows.age_months,
                rows[column],
                _get_marker_size(rows),
                color,
                marker=marker,
                alpha=0.7,
                label=method,
            )
        ax.set(title=title, xlabel="Age (months)")
    return _encode_figure(figure)


def plot_bland_altman(panels: dict[str, pd.DataFrame]) -> str:
    """Plot the agreement of `volume_ml` with `reference_ml` by method, one subplot per `panels` title.

    Horizontal lines mark the bias and the limits of agreement.
    """
    figure, axes = _create_subplots(len(panels))
    for ax, (title, table) in zip(axes, panels.items(), strict=True):
        ax.axhline(0, color="#999", linewidth=0.8)
        for method, rows, color, marker in _group_by_method(table):
            prediction, reference = rows.volume_ml.to_numpy(), rows.reference_ml.to_numpy()
            ax.scatter(
                (prediction + reference) / 2,
                prediction - reference,
                _get_marker_size(rows),
                color,
                marker=marker,
                alpha=0.7,
                label=method,
            )
            for level, line_style in zip(
                compute_agreement(prediction, reference)[2:], ("-", ":", ":"), strict=True
            ):
                ax.axhline(level, color=color, linestyle=line_style, linewidth=1)
        ax.set(title=title, xlabel="Mean with high field (ml)")
    axes[0].set_ylabel("Difference from high field (ml)")
    return _encode_figure(figure)


def plot_training_curves(history: pd.DataFrame, titles: dict[str, str]) -> str:
    """Plot against the epoch each column of `history` that has an entry in `titles`."""
    names = [name for name in titles if name in history]
    figure, axes = _create_subplots(len(names))
    for ax, name in zip(axes, names, strict=True):
        rows = history[history[name].notna()]
        ax.plot(
            rows.epoch,
            rows[name],
            color=_METHOD_STYLES[ENHANCED][0],
            marker="." if len(rows) < 40 else None,
        )
        ax.set(title=titles[name], xlabel="Epoch")
    return _encode_figure(figure)


def _group_by_method(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, str, str]]:
    for index, method in enumerate(sorted(table.method.unique(), key=get_method_sort_key)):
        color, marker = _METHOD_STYLES.get(
            method, _COMPARISON_STYLES[index % len(_COMPARISON_STYLES)]
        )
        yield get_method_title(method), table[table.method == method], color, marker


def _get_marker_size(rows: pd.DataFrame) -> float:
    return 28 if len(rows) < 60 else 8


def _create_subplots(subplot_count: int) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure((10.8, 3.1), dpi=130, layout="constrained")
    axes = figure.subplots(1, subplot_count, squeeze=False)[0]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.title.set_fontsize(10)
    return figure, list(axes)


def _encode_figure(figure: Figure) -> str:
    legend_handles = {
        name: handle
        for ax in figure.axes
        for handle, name in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if legend_handles:
        figure.legend(
            legend_handles.values(),
            legend_handles,
            loc="outside upper center",
            ncols=len(legend_handles),
            frameon=False,
        )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return encode_data_uri(buffer.getvalue(), "png")
