"""The four answers at the top of the report, and its rules as text to paste."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from qat_plugin.analysis.findings import Findings
from qat_plugin.analysis.suggestions import Suggestion, rule_as_dict
from qat_plugin.analysis.summary import Row
from qat_plugin.errors import some
from qat_plugin.exporting.report import DAMAGE, ExportReport
from qat_plugin.exporting.verify.distance import ALWAYS_ACCEPTED

_MENDS_IN_AN_ANSWER = 3


@dataclass(frozen=True)
class Answer:
    question: str
    verdict: str
    lines: list[str]
    # The page's class for it: "good", "caution", "damage" or nothing.
    tone: str = ""


def answers(findings: Findings, exports: Sequence[ExportReport]) -> list[Answer]:
    advice = findings.advice
    lines = [advice.explanation]
    if advice.suggestions and findings.scores.by_stage and not findings.health.damage:
        lines.append("That pays only if the score falls short.")
    change = Answer("What should I change?", advice.verdict, lines)
    if not findings.health.damage and damage_in(findings, exports):
        change = Answer(change.question, "Mend the damage", ["The file has it, and not the model. See above."])
    return [_quantized(findings), _error(findings), change, export_answer(exports)]


def damage_in(findings: Findings, exports: Sequence[ExportReport]) -> str:
    """The model's damage or, if it has none, a file's."""
    in_files = (export.details[DAMAGE] for export in exports if DAMAGE in export.details)
    return str(findings.health.damage or next(in_files, ""))


def percent(share: float | None) -> str:
    """A share above zero never shows as 0%."""
    if share is None:
        return ""
    if 0 < share < 0.0001:
        return "<0.01%"
    if share == 0:
        return "0%"
    return f"{share:.2%}" if share < 0.01 else f"{share:.1%}"


def _quantized(findings: Findings) -> Answer:
    summary = findings.summary
    rows = [layer.row for layer in findings.layers if layer.kernel]
    widths = Counter(map(_widths, rows))
    mix = ", ".join(f"{count} at {name}" for name, count in widths.most_common()) or "Activations only"
    # The target matters only if activations are quantized.
    target = f"for {summary.target}" if any(layer.inputs for layer in findings.layers) else "weights only"
    size = f"Weights take {decimal(summary.size_bytes)} packed, and {decimal(summary.float_bytes)} in float32."
    lines = [f"{mix}, {target}.", size]
    # Batch norms are folded away.
    if left := sum(not row.grid and row.kind not in ("BatchNormalization", "quantizer") for row in summary.rows):
        lines.append(f"Layers whose weights stay in float: {left}.")
    if summary.frozen_kernels:
        lines.append(summary.frozen_note())
    if mended := [f"{row.name} is {row.mend}." for row in summary.rows if row.mend]:
        lines += [summary.mended_note(), *mended[:_MENDS_IN_AN_ANSWER]]
        if more := mended[_MENDS_IN_AN_ANSWER:]:
            lines.append(f"The page and summary(qmodel) list {len(more)} more.")
    count = "1 layer" if len(rows) == 1 else f"{len(rows)} layers"
    return Answer("What is quantized?", count, lines)


def _widths(row: Row) -> str:
    return f"W{row.weight_bits}A{row.activation_bits}" if row.activation_bits else f"W{row.weight_bits}"


def _error(findings: Findings) -> Answer:
    comparison, worst = findings.comparison, findings.worst[0].error
    lines = [
        f"At the output, against {findings.reference}, on {comparison.samples:,} examples.",
        "It is a distance, not a drop in the score.",
        f"The worst layer is {worst.name}, with {percent(worst.effect)} by itself.",
    ]
    question, health = "Where is the error?", findings.health
    if health.damage:
        return Answer(question, "Damaged", [f"T{health.damage.symptom[1:]}.", health.damage.cause], "damage")
    if len(health.outputs) > 1:
        each = some([f"{output.name} {percent(output.whole)}" for output in health.outputs])
        lines.append(f"Each output against its own spread: {each}.")
    return Answer(question, f"{percent(comparison.output_error)} off", lines)


def export_answer(exports: Sequence[ExportReport]) -> Answer:
    """Yes only if every file was run, and no check was left out."""
    question = "Does the export match?"
    if not exports:
        lines = ["No export was checked. Pass exports=qat.export(..., validation_data=...)."]
        return Answer(question, "Not checked", lines, "caution")
    lines = [f"{export.format}: {_agreement(export)}" for export in exports]
    if any(DAMAGE in export.details for export in exports):
        return Answer(question, "Not the float model", lines, "damage")
    compared = [export.relative_error is not None for export in exports]
    if not all(compared) or any(export.not_checked for export in exports):
        return Answer(question, "Partly checked" if any(compared) else "Not checked", lines, "caution")
    if max(export.relative_error or 0 for export in exports) > ALWAYS_ACCEPTED:
        return Answer(question, "Within rounding noise", lines)
    return Answer(question, "Yes", lines, "good")


def _agreement(export: ExportReport) -> str:
    gaps = [f"Not checked: {note}" for note in export.not_checked]
    if export.relative_error is None:
        return " ".join(gaps) or "Its outputs were not compared with the model's."
    top1 = "" if export.top1_agreement is None else f", with the same top-1 for {export.top1_agreement:.2%}"
    # An engine that could not run is compared through its source, and that must not read as the engine's result.
    runtime = export.details.get("Compared through")
    through = f", through {runtime}" if runtime else ""
    figures = f"{percent(export.relative_error)} from Keras on {export.samples:,} examples{top1}{through}."
    return " ".join([*gaps, figures])


def rules_as_python(suggestions: Sequence[Suggestion]) -> str:
    def cost(added: int) -> str:
        return f"+{decimal(added)}" if added > 0 else "no more bytes"

    lines = [f"    qat.{each.rule!r},  # {each.description}, {cost(each.added_bytes)}" for each in suggestions]
    return "\n".join(["rules = [", *lines, "]"])


def rules_as_json(suggestions: Sequence[Suggestion]) -> str:
    entries = [rule_as_dict(suggestion.rule) for suggestion in suggestions]
    return json.dumps({"rules": entries}, indent=2, ensure_ascii=False)
