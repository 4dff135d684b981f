"""Open a saved model, whichever Keras wrote it and whatever the file is called."""

import io
import json
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import keras

from qat_plugin.errors import QATError, warn
from qat_plugin.files.keras2.conversion import convert
from qat_plugin.files.keras2.graph import Converted
from qat_plugin.files.keras2.layers import LAMBDA_REFUSAL
from qat_plugin.files.keras2.weights import weights_in_archive, weights_in_h5, with_names_from_h5
from qat_plugin.files.tfmot.transfer import transfer_and_warn
from qat_plugin.models.functional import adopt
from qat_plugin.planning.schemes import Scheme
from qat_plugin.planning.settings import Settings
from qat_plugin.process_settings import deep_recursion
from qat_plugin.quantizing.pipeline import quantize_keras3
from qat_plugin.tracing.keras_private import paths_for_torch

_SAVE_AGAIN = 'Save the whole model with model.save("model.keras") and open that file.'


def load_model(
    path: str | os.PathLike[str],
    *,
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> keras.Model:
    """Open a `.keras` or `.h5` file of Keras 3 or Keras 2, float or quantized, as a Keras 3 model.

    A file of tensorflow-model-optimization gives a quantized model, as `from_tfmot` does.

    Args:
        path: The file. Its content decides the format, not its extension.
        custom_objects: Keras 3 classes and functions, by the names that the file uses for them.
        compile: Restore the loss, metrics and optimizer state of a Keras 3 file.
            A Keras 2 file always gives an uncompiled model.
        safe_mode: Refuse a file that holds Python code, as a `Lambda` layer does.
    """
    opened = open_file(path, custom_objects, compile, safe_mode)
    if not isinstance(opened, Converted):
        return opened
    if opened.marked:
        return transfer_and_warn(opened, Settings(Scheme(), ()), quantize_keras3)
    return opened.layer


@paths_for_torch()
def open_file(
    path: str | os.PathLike[str], custom_objects: dict[str, Any] | None, compile: bool, safe_mode: bool
) -> keras.Model | Converted:
    """The model of a Keras 3 file, or the converted layers of a Keras 2 file."""
    path = Path(path).expanduser()
    callers_error = sys.exc_info()[1]
    try:
        with deep_recursion():
            reader = _open_archive if _suffix_by_content(path) == ".keras" else _open_h5
            opened = reader(path, custom_objects, compile, safe_mode)
            adopt(opened)
            return opened
    except Exception as error:  # Keras, h5py and zipfile report a bad file with any exception type.
        raise QATError(f"Cannot open {path}: {_explain(error, callers_error)}") from error


def _suffix_by_content(path: Path) -> str:
    if (path / "saved_model.pb").exists():
        raise QATError(
            "it is a SavedModel folder, which holds no Keras 3 layers. If Keras 2 wrote it, open it with "
            f"tf_keras.models.load_model first. {_SAVE_AGAIN}"
        )
    if path.is_dir():
        raise QATError("it is a folder. Give the path of a .keras or .h5 file.")
    if not path.exists():
        raise QATError("there is no such file. Check the path.")
    with path.open("rb") as file:
        start = file.read(4)
    if not start:
        raise QATError("the file is empty. Copy or save it again.")
    if start == b"PK\x03\x04":
        return ".keras"
    if h5py.is_hdf5(path):
        return ".h5"
    raise QATError(f"it is neither a .keras archive nor an HDF5 file. {_SAVE_AGAIN}")


def _open_archive(
    path: Path, custom_objects: dict[str, Any] | None, compile: bool, safe_mode: bool
) -> keras.Model | Converted:
    with zipfile.ZipFile(path) as archive:
        if not {"metadata.json", "config.json", "model.weights.h5"} <= set(archive.namelist()):
            raise QATError(f"it is a zip archive, but not one of a Keras model. {_SAVE_AGAIN}")
        if json.loads(archive.read("metadata.json"))["keras_version"].startswith("2."):
            with h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
                config = json.loads(archive.read("config.json"))
                weights = partial(weights_in_archive, file)
                return convert(config, weights, custom_objects=custom_objects, safe_mode=safe_mode)
    return _open_keras3(path, ".keras", custom_objects, compile, safe_mode)


def _open_h5(
    path: Path, custom_objects: dict[str, Any] | None, compile: bool, safe_mode: bool
) -> keras.Model | Converted:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise QATError(
                "it holds weights only, or other data, and no architecture. "
                f"Build the model in code and call model.load_weights on the file. {_SAVE_AGAIN}"
            )
        if file.attrs["keras_version"][:2] in ("2.", b"2."):
            config = with_names_from_h5(file, json.loads(file.attrs["model_config"]))
            weights = partial(weights_in_h5, file)
            return convert(config, weights, custom_objects=custom_objects, safe_mode=safe_mode)
        compile = compile and "training_config" in file.attrs  # Keras would log a complaint.
    return _open_keras3(path, ".h5", custom_objects, compile, safe_mode)


def _open_keras3(
    path: Path, suffix: str, custom_objects: dict[str, Any] | None, compile: bool, safe_mode: bool
) -> keras.Model:
    callers_error = sys.exc_info()[1]
    with tempfile.TemporaryDirectory() as folder:
        if path.suffix != suffix:  # Keras picks its reader by the extension.
            path = shutil.copyfile(path, Path(folder, f"model{suffix}"))
        load = partial(keras.saving.load_model, path, custom_objects=custom_objects, safe_mode=safe_mode)
        try:
            return load(compile=compile)
        except Exception as error:
            if not compile:
                raise
            # A loss that Keras cannot find, even its own "mse" in an .h5 file, should not stop the model loading.
            model = load(compile=False)
            warn(f"The model is not compiled, as its training setup did not load: {_explain(error, callers_error)}")
            return model


def _causes(error: BaseException | None, callers_error: BaseException | None) -> Iterator[BaseException]:
    # Called from an except block, every chain ends in the caller's error, which says nothing of the file.
    while error is not None and error is not callers_error:
        yield error
        error = error.__cause__ or error.__context__


def _explain(error: Exception, callers_error: BaseException | None) -> str:
    """The cause and remedy behind Keras's wrappers, which each repeat the model's whole config."""
    causes = list(_causes(error, callers_error))
    for cause in causes:
        if isinstance(cause, QATError):
            return str(cause)
    root = causes[-1]
    text = str(root).split("Full object config")[0].strip()[:400]
    if "`Lambda`" in text or "`lambda`" in text:
        return LAMBDA_REFUSAL
    if text.startswith(("Could not locate", "Unknown ")):
        return f'{text.split(". ")[0]}. Pass it in custom_objects, as in custom_objects={{"Name": Name}}.'
    if isinstance(root, PermissionError):
        return f"{root.strerror}. Check the file's permissions."
    if isinstance(root, (zipfile.BadZipFile, OSError, EOFError, json.JSONDecodeError)):
        return f"the file is truncated or damaged ({text}). Copy or save it again."
    return (
        f"{type(root).__name__}: {text}\nThe file is damaged, or needs another Keras than "
        f"{keras.__version__}. Save it again, or upgrade Keras if a newer one wrote it."
    )
