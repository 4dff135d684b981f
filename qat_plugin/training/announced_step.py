"""Let callbacks change how a step is traced, for just the steps that they announce.

Keras tells no callback of Ctrl-C, so a change that was simply left on the model would outlive its run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from qat_plugin.tracing.keras_private import build_for_training


@dataclass(frozen=True)
class Change:
    """Attributes to set on `targets` while the step runs. The step is traced again when they differ.

    The step reads the attributes in `turning` at each call, so a change in those needs no new trace.
    """

    targets: Sequence[Any] = field(compare=False)
    owner: object
    attributes: dict[str, Any]
    turning: dict[str, Any] = field(default_factory=dict, compare=False)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        spaces = [vars(target) for target in self.targets]
        values = self.attributes | self.turning
        before = [{name: space[name] for name in values if name in space} for space in spaces]
        try:
            for space in spaces:
                space.update(values)
            yield
        finally:
            for space, own in zip(spaces, before, strict=True):
                for name in values:
                    space.pop(name, None)
                space.update(own)


def announce(model: keras.Model, change: Change | None, kind: str = "train") -> None:
    """Put `change` in force for the model's next `"train"` or `"test"` step. None changes nothing."""
    step = getattr(model, f"{kind}_function")
    if not isinstance(step, _AnnouncedStep):
        step = _AnnouncedStep(model, kind, step)
        setattr(model, f"{kind}_function", step)
    if change:
        step.announced[change.owner] = change


def withdraw(model: keras.Model) -> None:
    """Give the model its plain steps back."""
    for kind in ("train", "test"):
        if isinstance(step := getattr(model, f"{kind}_function"), _AnnouncedStep):
            setattr(model, f"{kind}_function", _fresh_step(model, kind) if step.traced_with else step.step)


def _fresh_step(model: keras.Model, kind: str) -> Callable[..., Any]:
    name = f"{kind}_step"
    if name in vars(model):
        # JAX would reuse its trace of a function object that it has seen.
        vars(model)[name] = functools.partial(vars(model)[name])
    getattr(model, f"make_{kind}_function")(force=True)
    return getattr(model, f"{kind}_function")


class _AnnouncedStep:
    def __init__(self, model: keras.Model, kind: str, step: Callable[..., Any]) -> None:
        self.model = model
        self.kind = kind
        self.step = step
        self.announced: dict[object, Change] = {}
        self.traced_with: dict[object, Change] = {}
        self.has_run = False

    def __call__(self, *args: Any) -> Any:
        changes = self.announced
        self.announced = {}
        if self.kind == "train" and not self.has_run:
            build_for_training(self.model, args[0])
        self.has_run = True
        with contextlib.ExitStack() as stack:
            for change in changes.values():
                stack.enter_context(change.in_force())
            # Keras looks `train_step` up when it makes the function, and the rest when it traces it.
            if changes != self.traced_with:
                self.step = _fresh_step(self.model, self.kind)
                self.traced_with = changes
                if changes:
                    setattr(self.model, f"{self.kind}_function", self)
            return self.step(*args)
