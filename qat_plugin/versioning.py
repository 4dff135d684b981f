"""The format version that each of our layers writes into a saved model."""

from typing import Any

import keras

from qat_plugin.errors import QATError

FORMAT_VERSION = 2

serializable = keras.saving.register_keras_serializable(package="qat_plugin")


class Versioned:
    """Mixin for layers. Upgrades of older configs belong in `from_config`."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "format_version": FORMAT_VERSION}  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        version = config.pop("format_version")
        if version > FORMAT_VERSION:
            raise QATError(
                f"This model was saved in format version {version}, and the installed qat_plugin reads "
                f"up to version {FORMAT_VERSION}. Upgrade qat-plugin to open it."
            )
        if "layer" in config:
            config["layer"] = keras.saving.deserialize_keras_object(config["layer"])
        return cls(**config)
