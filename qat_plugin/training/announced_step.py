"""Let callbacks change how a step is traced, for just the steps that they announce.

Keras tells no callback of Ctrl-C, so a change that was simply left on the model would outlive its run.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras


@dataclass(frozen=True)
class Change:
    """Attributes to set on `target` while the step runs. The step is traced again when they differ."""

    target: Any = field(compare=False)
    owner: object
    attributes: dict[str, Any]

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        own = vars(self.target)
        before = {name: own[name] for name in self.attributes if name in own}
        own.update(self.attributes)
        try:
            yield
        finally:
            for name in self.attributes:
                del own[name]
            own.update(before)


def announce(model: keras.Model, change: Change, kind: str = "train") -> None:
    """Put `change` in force for the model's next `"train"` or `"test"` step."""
    step = getattr(model, f"{kind}_function")
    if not isinstance(step, _AnnouncedStep):
        step = _AnnouncedStep(model, kind, step)
        setattr(model, f"{kind}_function", step)
    step.announced[change.owner] = change


def withdraw(model: keras.Model) -> None:
    """Give the model its plain steps back."""
    for kind in ("train", "test"):
        if isinstance(getattr(model, f"{kind}_function"), _AnnouncedStep):
            _fresh_step(model, kind)


def _fresh_step(model: keras.Model, kind: str) -> Callable[..., Any]:
    getattr(model, f"make_{kind}_function")(force=True)
    return getattr(model, f"{kind}_function")


class _AnnouncedStep:
    def __init__(self, model: keras.Model, kind: str, step: Callable[..., Any]) -> None:
        self.model, self.kind, self.step = model, kind, step
        self.announced: dict[object, Change] = {}
        self.traced_with: dict[object, Change] = {}

    def __call__(self, *args: Any) -> Any:
        changes, self.announced = self.announced, {}
        if changes != self.traced_with:
            self.step, self.traced_with = _fresh_step(self.model, self.kind), changes
            if changes:
                setattr(self.model, f"{self.kind}_function", self)
        with contextlib.ExitStack() as stack:
            for change in changes.values():
                stack.enter_context(change.in_force())
            return self.step(*args)
