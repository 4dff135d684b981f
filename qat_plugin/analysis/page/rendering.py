"""Fill the templates."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from rich.filesize import decimal

from qat_plugin.analysis.findings import Findings
from qat_plugin.analysis.page import figures
from qat_plugin.analysis.page.answers import answers, damage_in, export_answer, percent, rules_as_json, rules_as_python
from qat_plugin.analysis.page.scoreboard import scoreboard
from qat_plugin.analysis.summary import Row
from qat_plugin.exporting.report import ExportReport


def render(findings: Findings, exports: Sequence[ExportReport]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qat_plugin.analysis.page", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=percent,
        size=decimal,
        as_python=rules_as_python,
        as_json=rules_as_json,
        # Layers may share a quantizer.
        histogram=functools.cache(figures.histogram),
    )
    with figures.own_style():
        return environment.get_template("page.html").render(
            findings=findings,
            scoreboard=scoreboard(findings.scores, exports),
            answers=answers(findings, exports),
            damage=damage_in(findings, exports),
            chart=figures.error_chart(findings.layers, findings.worst),
            floats=_floats_by_reason(findings),
            exports=[_export(export) for export in exports],
        )


def _floats_by_reason(findings: Findings) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in findings.summary.rows:
        if row.size_bytes and row.weight_bits is None:
            groups[row.note].append(row)
    return groups


def _export(export: ExportReport) -> dict[str, Any]:
    # A page gets passed around, so it names the file but not its folder. Float layers get a folded list.
    rows = dataclasses.replace(export, path=Path(export.path.name))._table()[1]
    facts = [row for row in rows if not row[0].startswith(" ")]
    return {"report": export, "answer": export_answer([export]), "facts": facts}
