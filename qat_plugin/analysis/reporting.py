"""`report`: one page on the score, what is quantized, where the error is, what to change, and how exports match."""

import html
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras

from qat_plugin.analysis.findings import Findings, examine
from qat_plugin.analysis.page.answers import answers, damage_in, rules_as_python
from qat_plugin.analysis.page.scoreboard import scoreboard
from qat_plugin.errors import QATError
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.staging import check_destination, staged
from qat_plugin.guard.damage import warn_of
from qat_plugin.layers.lookup import is_quantized
from qat_plugin.planning.schemes import Rule


class Report:
    """Prints its answers, shows as a page in a notebook, and saves as that page. It holds nothing of the model."""

    def __init__(self, page: str, text: str, rules: list[Rule]) -> None:
        self._page, self._text, self._rules = page, text, rules

    @property
    def rules(self) -> list[Rule]:
        """The suggested rules, for `quantize`. Put them before your own, since the first match wins."""
        return list(self._rules)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one HTML file that needs no other."""
        destination = Path(path).expanduser()
        check_destination(destination, is_folder=False)
        with staged(destination) as draft:
            draft.write_text(self._page, encoding="utf-8")

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        # Without a base of its own, a link within the page would load the notebook into the frame.
        page = html.escape(self._page.replace("<head>", '<head><base href="about:srcdoc">', 1))
        style = "width:100%;height:80vh;min-height:600px;border:1px solid #d5d9e0"
        return f'<iframe title="Quantization report" sandbox="" style="{style}" srcdoc="{page}"></iframe>'


def report(
    qmodel: keras.Model,
    data: Any,
    *,
    float_model: keras.Model | None = None,
    calibrated_model: keras.Model | None = None,
    exports: ExportReport | Iterable[ExportReport] = (),
    max_samples: int | None = 128,
) -> Report:
    """Measure `qmodel` and draw the page. Show the result in a notebook, or `save` it.

    `data` is whatever `fit` or `predict` takes; the model runs once for each layer on at most `max_samples`
    examples of it. Errors are against `float_model` or, without it, against `qmodel`'s own unrounded weights.
    `exports` is what `export` returned for this model, once or several times.

    If `data` has labels, the page opens with the task's score for `float_model`, for `calibrated_model`, which is
    `qmodel` from before training, for `qmodel` and for each file. Scores are on 80 times `max_samples` examples, up
    to 10,000.
    """
    if float_model is not None and (not isinstance(float_model, keras.Model) or is_quantized(float_model)):
        raise QATError("float_model must be the Keras model from before quantize(). Pass that, or leave it out.")
    checked = list(exports) if isinstance(exports, Iterable) and not isinstance(exports, str) else [exports]
    for export in checked:
        if not isinstance(export, ExportReport):
            raise QATError(
                f"exports takes what export() returns, but got {export!r}. "
                "Pass exports=export(qmodel, path, format=..., validation_data=...)."
            )
    return report_of(examine(qmodel, data, float_model, max_samples, calibrated_model=calibrated_model), checked)


def report_of(findings: Findings, exports: Sequence[ExportReport]) -> Report:
    # Imported here, as matplotlib is slow to load.
    from qat_plugin.analysis.page.rendering import render

    rules = [suggestion.rule for suggestion in findings.advice.suggestions]
    lines = [f"{a.question} {a.verdict}. {' '.join(a.lines)}" for a in answers(findings, exports)]
    lines.insert(0, str(scoreboard(findings.scores, exports)))
    if damage := damage_in(findings, exports):
        warn_of(damage)
        lines.insert(0, damage)
    text = "\n".join([*lines, rules_as_python(findings.advice.suggestions)] if rules else lines)
    return Report(render(findings, exports), text, rules)
