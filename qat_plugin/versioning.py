"""The format version that each of our layers writes into a saved model."""

from collections.abc import Mapping
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.tracing.keras_private import paths_for_torch

FORMAT_VERSION = 4
# The keys of saved configs that differ from the names of the arguments.
_ARGUMENTS = {"grid": "qtype", "step": "scale", "steps": "scales"}

serializable = keras.saving.register_keras_serializable(package="qat_plugin")


def require_known_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise QATError(
            f"This model was saved in format version {version}, and the installed qat_plugin reads "
            f"up to version {FORMAT_VERSION}. Upgrade qat-plugin to open it."
        )


class Versioned:
    """Mixin for layers. Upgrades of older configs belong in `from_config`."""

    # What the layer remembers of how it came about. It is saved with the config.
    record: Mapping[str, Any] = {}

    def note(self, **entries: Any) -> None:
        """Add to the record. None takes an entry out."""
        self.record = {key: value for key, value in {**self.record, **entries}.items() if value is not None}

    @paths_for_torch()
    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        return super().add_weight(*args, **kwargs)  # type: ignore[misc]

    def get_config(self) -> dict[str, Any]:
        own = {"format_version": FORMAT_VERSION, "record": dict(self.record)}
        return {**super().get_config(), **own}  # type: ignore[misc]

    @classmethod
    @paths_for_torch()
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        require_known_version(config.pop("format_version"))
        if isinstance(config.get("layer"), dict):
            config["layer"] = keras.saving.deserialize_keras_object(config["layer"])
        record = config.pop("record", {"parts_unrecorded": True})
        layer = cls(**{_ARGUMENTS.get(key, key): value for key, value in config.items()})
        layer.note(**record)
        return layer
