"""The scores that open the report, in words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from qat_plugin.analysis.scoring import FLOAT, Scores
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.verify.scores import LOSS

# On fewer examples, chance moves an accuracy by more than a point.
_FEW_SAMPLES = 1000
_SHARE = re.compile(r"accuracy|(^|_)acc($|_)")


@dataclass(frozen=True)
class Column:
    """A stage of the model, or a file."""

    title: str
    figure: str
    lines: list[str]
    # The further scores.
    others: list[str]
    is_subject: bool = False


@dataclass(frozen=True)
class Scoreboard:
    verdict: str
    columns: list[Column]
    notes: list[str]

    def __str__(self) -> str:
        figures = ", ".join(f"{column.title} {column.figure}" for column in self.columns)
        return " ".join(filter(None, [f"How does it score? {self.verdict}.", figures and f"{figures}.", *self.notes]))


def scoreboard(scores: Scores, exports: Sequence[ExportReport]) -> Scoreboard:
    if not scores.by_stage:
        return _without_scores(scores)
    lead, *others = _names(scores, exports)
    in_float = scores.by_stage.get(FLOAT, {}).get(lead)
    columns = []
    for stage, figures in scores.by_stage.items():
        lines = []
        if stage != FLOAT and in_float is not None and lead in figures:
            lines.append(_distance(lead, figures[lead], in_float, "float"))
        columns.append(Column(stage, _figure(lead, figures), lines, _listed(others, figures), stage == scores.subject))
    columns += [_of_file(export, lead, others, scores.subject) for export in exports]

    own = scores.by_stage[scores.subject]
    verdict = f"{lead[0].upper()}{_words(lead[1:])} {_figure(lead, own)}"
    notes = [f"On {scores.samples:,} examples."]
    if scores.samples < _FEW_SAMPLES:
        notes.append("With so few, a small difference may be chance.")
    if in_float is not None:
        verdict += f", {_distance(lead, own[lead], in_float, 'the float model')}"
    elif FLOAT not in scores.by_stage:
        notes.append("Give the float model to see its score beside this.")
    return Scoreboard(verdict, columns, [*notes, *scores.notes])


def _without_scores(scores: Scores) -> Scoreboard:
    if scores.agreement is None:
        return Scoreboard("Not scored", [], list(scores.notes))
    verdict = (
        f"Not scored, but it picks the float model's class for {scores.agreement:.1%} of {scores.samples:,} examples"
    )
    return Scoreboard(verdict, [], list(scores.notes))


def _names(scores: Scores, exports: Sequence[ExportReport]) -> list[str]:
    """The model's own scores stand alone, unless a file lacks them. The first is one that all have."""
    names = list(scores.by_stage[scores.subject])
    files = [export.scores for export in exports if export.scores]
    shared = [name for name in names if all(name in file for file in files)]
    if set(scores.own_names) & set(shared):
        names = [name for name in names if name in (*scores.own_names, LOSS)]
    return sorted(names, key=lambda name: name not in shared)


def _of_file(export: ExportReport, lead: str, others: list[str], subject: str) -> Column:
    """It has its own examples, so it is compared with the model on those."""
    lines = []
    if lead in export.scores and lead in export.model_scores:
        distance = _distance(lead, export.scores[lead], export.model_scores[lead], subject.lower())
        lines = [
            distance,
            f"on {export.samples:,} examples, in {export.details.get('Compared through', 'its runtime')}",
        ]
    elif export.relative_error is None:
        lines = ["It was not run."]
    else:
        lines = ["Compile qmodel before export, and give validation_data labels."]
    return Column(export.path.name, _figure(lead, export.scores), lines, _listed(others, export.scores))


def _listed(names: list[str], figures: dict[str, float]) -> list[str]:
    return [f"{_words(name)} {_figure(name, figures)}" for name in names if name in figures]


def _words(name: str) -> str:
    return name.replace("_", " ")


def _figure(name: str, figures: dict[str, float]) -> str:
    if name not in figures:
        return "not scored"
    return f"{figures[name]:.2%}" if _is_share(name, figures[name]) else _number(figures[name], 4)


def _distance(name: str, value: float, base: float, other: str) -> str:
    gap = abs(value - base)
    if gap <= 1e-6 * abs(base):
        return f"the same as {other}"
    amount = f"{100 * gap:.2f} points" if _is_share(name, max(value, base)) else _number(gap, 2)
    return f"{amount} {'above' if value > base else 'below'} {other}"


def _is_share(name: str, value: float) -> bool:
    return bool(_SHARE.search(name.lower())) and 0 <= value <= 1


def _number(value: float, digits: int) -> str:
    return f"{value:,.0f}" if abs(value) >= 10**digits - 0.5 else f"{value:.{digits}g}"
