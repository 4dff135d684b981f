"""Choose for each quantizer of a model the one in a file whose range it takes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from qat_plugin.errors import some
from qat_plugin.layers.activation import Quantizer, SkipQuantizer
from qat_plugin.layers.plans import REMEDY, OtherPlanError

Saved = TypeVar("Saved", bound=Hashable)


def match_quantizers(
    tensors_of: Mapping[Quantizer, Sequence[Any]],
    saved_on: Mapping[Any, Sequence[Saved]],
    source_of: Callable[[Any], Any],
    fits: Callable[[Saved, Quantizer], bool],
    *,
    each_once: bool,
) -> dict[Quantizer, Saved]:
    """The first that fits on the same tensor, or else on one with the same source, whose values were only moved.

    Any key may stand for a tensor. With `each_once`, no saved quantizer serves two of the model's.
    """
    saved_near: dict[Any, list[Saved]] = defaultdict(list)
    for tensor, group in saved_on.items():
        saved_near[source_of(tensor)] += group
    same = {own: [x for tensor in tensors for x in saved_on.get(tensor, ())] for own, tensors in tensors_of.items()}
    near = {
        own: [x for tensor in tensors for x in saved_near[source_of(tensor)]]
        for own, tensors in tensors_of.items()
        if not isinstance(own, SkipQuantizer)
    }
    taken: dict[Quantizer, Saved] = {}
    used: set[Saved] = set()

    def free(candidates: list[Saved]) -> list[Saved]:
        return [saved for saved in candidates if not (each_once and saved in used)]

    for own, candidates in (*same.items(), *near.items()):
        if own not in taken and (fitting := next((x for x in free(candidates) if fits(x, own)), None)):
            taken[own] = fitting
            used.add(fitting)

    unlike = [own for own in tensors_of if own not in taken and free(same[own])]
    gone = set().union(*saved_on.values()).difference(used, *(same[own] for own in unlike))
    # A release gives a few tensors another format, and other settings do that to most.
    if len(unlike) > len(taken) + len(gone):
        raise OtherPlanError(f"The file has another number format for {some([own.name for own in unlike])}. {REMEDY}")
    return taken
