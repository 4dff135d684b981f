"""The plots, as SVG in data URLs. They number the layers, so no name passes through matplotlib's text markup."""

import base64
import functools
import importlib.resources
import io
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qat_plugin.analysis.distributions import Distribution
from qat_plugin.analysis.findings import LayerFindings

_BLUE, _PALE, _RED, _INK, _GREY = "#3b6fb6", "#a9c1e3", "#c8442d", "#1c2430", "#667085"
_MAX_LEVELS_DRAWN = 32
# The edges of a histogram's plot area, in points.
_LEFT, _RIGHT, _TOP, _BOTTOM = 28, 369, 3, 87
_STYLE = {
    # Text stays text, which is a fraction of the size of its outlines.
    "svg.fonttype": "none",
    "svg.hashsalt": "qat_plugin",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.labelcolor": _GREY,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
}


def own_style() -> AbstractContextManager[None]:
    """Draw inside this. It sets the user's matplotlib settings aside, and puts them back."""
    return matplotlib.style.context(["default", _STYLE])


def error_chart(layers: Sequence[LayerFindings], worst: Sequence[LayerFindings]) -> str:
    figure = Figure(figsize=(7.6, 3.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    numbers = [layer.number for layer in layers]
    marked = {layer.number for layer in worst}
    colours = [_RED if number in marked else _PALE for number in numbers]
    bars = top.bar(numbers, [layer.error.effect for layer in layers], color=colours)
    top.bar_label(bars, [str(number) if number in marked else "" for number in numbers], color=_RED, fontsize=8)
    top.set_ylabel("effect on output")
    top.margins(x=0.01, y=0.12)
    kernels = [layer for layer in layers if layer.kernel]
    for name, colour in ("accumulated", _INK), ("alone", _BLUE):
        points = [layer.number for layer in kernels], [getattr(layer.error, name) for layer in kernels]
        bottom.plot(*points, ".-", color=colour, label=name, linewidth=1, markersize=3)
    bottom.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, borderaxespad=0)
    bottom.set(xlabel="layer number, in the order of execution", ylabel="at the layer")
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    for axes in top, bottom:
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    return _data_url(figure)


def histogram(distribution: Distribution) -> str:
    """From a template: matplotlib takes 50 ms for each, and a page has hundreds."""
    qtype, edges, counts = distribution.qtype, distribution.edges, distribution.counts
    heights = np.log10(counts, where=counts > 0, out=np.full(len(counts), -0.5))
    ceiling = max(heights.max(), 1) * 1.08
    ends = qtype.low - 0.5, qtype.high + 0.5
    margin = (ends[1] - ends[0]) * 0.04
    used = np.flatnonzero(counts)
    reach = [*ends, *edges[used], *edges[used + 1]]

    def x(value: Any) -> Any:
        return np.interp(value, (min(reach) - margin, max(reach) + margin), (_LEFT, _RIGHT)).round(1)

    def y(height: Any) -> Any:
        return np.interp(height, (-0.5, ceiling), (_BOTTOM, _TOP)).round(1)

    third = len(counts) // 3
    areas = []
    for start, colour in (0, _RED), (third, _BLUE), (2 * third, _RED):
        if counts[start : start + third].any():
            stairs = zip(y(heights[start : start + third]), x(edges[start + 1 : start + third + 1]), strict=True)
            areas.append((colour, x(edges[start]), "".join(f"V{top}H{right}" for top, right in stairs)))
    # The zero point gets a tick only if there is room for its label.
    has_room = ends[0] + 3 * margin < distribution.zero_point < ends[1] - 3 * margin
    zero = [distribution.zero_point] if has_room else []
    powers = range(0, int(ceiling) + 1, 1 if ceiling < 3 else 3)
    svg = _histogram_template().render(
        areas=areas,
        borders=x(np.arange(qtype.low, qtype.high) + 0.5) if qtype.high - qtype.low < _MAX_LEVELS_DRAWN else [],
        ends=x(ends),
        x_ticks=[(x(qvalue), f"{qvalue:g}") for qvalue in (qtype.low, *zero, qtype.high)],
        y_ticks=[(y(power), f"{10 ** (power % 3)}{' kMGT'[power // 3]}".strip()) for power in powers],
        frame=(_LEFT, _RIGHT, _TOP, _BOTTOM),
        ink=_INK,
        grey=_GREY,
    )
    return _as_url(" ".join(svg.split()).encode())


@functools.cache
def _histogram_template() -> jinja2.Template:
    return jinja2.Template(importlib.resources.files(__package__).joinpath("histogram.svg").read_text("utf-8"))


def _as_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    metadata = dict[str, Any].fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(svg, format="svg", metadata=metadata)
    # A path's points need no more than a hundredth of a pixel.
    return _as_url(re.sub(rb"(\.\d\d)\d+ ", rb"\1 ", b" ".join(svg.getvalue().split())))
