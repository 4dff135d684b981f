"""Tell which layer of a model a name in a weights file stands for.

Keras numbers automatic names by process, so a file's `dense_7` may be this model's `dense_2`. The order in which layers
were made is the same, and so is what each is nested in. A quantizer is named after the call whose result it rounds.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?", re.DOTALL)
_QUANTIZER = re.compile(r"(.*)\.quant_*", re.DOTALL)


@dataclass(frozen=True)
class Names:
    """Dotted paths. A file has nothing of a `keras.ops` call, but for the name of a quantizer behind it."""

    layers: Collection[str]
    # The calls whose results have a quantizer.
    producers: Collection[str]
    ops: Collection[str] = ()

    def heads(self) -> set[str]:
        return {name.partition(".")[0] for name in (*self.layers, *self.producers, *self.ops)}

    def layer_heads(self) -> set[str]:
        return {name.partition(".")[0] for name in self.layers}

    def inside(self, head: str) -> "Names":
        def tails(names: Iterable[str]) -> set[str]:
            return {name[len(head) + 1 :] for name in names if name.startswith(f"{head}.")}

        return Names(tails(self.layers), tails(self.producers), tails(self.ops))


def producer_of(quantizer: str) -> str:
    named = _QUANTIZER.fullmatch(quantizer)
    return named[1] if named else quantizer


def stem_of(name: str) -> str:
    return _stem_and_number(name.rpartition(".")[2])[0]


def translation(saved: Names, own: Names, *, same_names_first: bool = False) -> dict[str, str]:
    """From the file's names to the model's. A name that could mean several calls is left out.

    `same_names_first` is for a model of which a part was loaded, and so has the numbers of another process.
    """
    found, own_groups = {}, _by_stem(own.heads())
    for stem, group in _by_stem(saved.heads()).items():
        same = set(group).intersection(own_groups[stem] if same_names_first else ())
        theirs, ours = ([name for name in names if name not in same] for names in (group, own_groups[stem]))
        for old, new in [*((name, name) for name in same), *_pairs(theirs, ours, saved, own)]:
            found[old] = new
            if (inner := saved.inside(old)).heads():
                inside = translation(inner, own.inside(new), same_names_first=same_names_first)
                found |= {f"{old}.{a}": f"{new}.{b}" for a, b in inside.items()}
    return found


def _stem_and_number(name: str) -> tuple[str, int]:
    parts = _NUMBERED.fullmatch(name)
    assert parts
    return parts[1], int(parts[2] or 0)


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """Each group is in the order of its numbers."""
    groups = defaultdict(list)
    for name in sorted(names, key=lambda name: (_stem_and_number(name), name)):
        groups[_stem_and_number(name)[0]].append(name)
    return groups


def _pairs(old: list[str], new: list[str], saved: Names, own: Names) -> list[tuple[str, str]]:
    if len(old) in (0, len(new)):
        return list(zip(old, new, strict=False))
    # The file knows only some of these calls. Those of one model were numbered in a row, so all moved alike.
    numbers = [_stem_and_number(name)[1] for name in old]
    by_number = {_stem_and_number(name)[1]: name for name in new}
    shifts = [shift for shift in (n - numbers[0] for n in by_number) if all(n + shift in by_number for n in numbers)]
    choices = [[(name, by_number[n + shift]) for name, n in zip(old, numbers, strict=True)] for shift in shifts]
    # Where the model was put together from several, the calls that are rounded may still be the same ones.
    known = [name for name in new if name in own.layer_heads() or name in own.producers]
    if not choices and len(known) == len(old):
        choices = [list(zip(old, known, strict=True))]
    saved_layers, own_layers = saved.layer_heads(), own.layer_heads()

    def agreement(pairs: list[tuple[str, str]]) -> tuple[int, int, bool]:
        layers = sum(a in saved_layers and b in own_layers for a, b in pairs)
        quantizers = sum(a in saved.producers and b in own.producers for a, b in pairs)
        return layers, quantizers, all(a == b for a, b in pairs)

    scores = list(map(agreement, choices))
    if scores and scores.count(max(scores)) == 1:
        return choices[scores.index(max(scores))]
    return []
