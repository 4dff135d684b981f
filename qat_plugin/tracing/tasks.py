"""KerasHub's tasks: models that come compiled, and whose `fit` and `predict` take raw text or images."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.ir.decoder import Vocabulary
from qat_plugin.tracing.handlers import own_class
from qat_plugin.tracing.keras_private import compile_arguments
from qat_plugin.tracing.registry import is_from

# Its tokenizers of byte pairs merge across a whole text. Cutting it into these words first seldom changes a token.
_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+| ?\p{L}+| ?\p{N}+|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SAMPLES = "a", "the quick brown fox", "It's 1,024 km (or so) away!", "one\ntwo\n\nthree", "Café crème, 東京"


def _is_a(thing: Any, class_name: str) -> bool:
    return any(is_from("keras_hub", cls) and cls.__name__ == class_name for cls in type(thing).__mro__)


def is_task(model: Any) -> bool:
    return _is_a(model, "Task")


def preprocessing_of(model: Any) -> Callable[..., Any] | None:
    """From raw inputs and labels to the model's."""
    return model.preprocess_samples if is_task(model) and model.preprocessor is not None else None


def gives_logits(model: Any) -> bool:
    over_classes = keras.losses.SparseCategoricalCrossentropy, keras.losses.CategoricalCrossentropy
    has_class_loss = isinstance(getattr(model, "loss", None), over_classes)
    if not (has_class_loss and is_task(model) and len(model.outputs) == 1):
        return False
    config = model.loss.get_config()
    return config["from_logits"] and config.get("axis", -1) == -1


def compile_like(model: keras.Model, source: keras.Model) -> None:
    """With the same losses, and with new metrics and a new optimizer. A task's own `compile` has other arguments."""

    def fresh(value: Any) -> Any:
        has_state = isinstance(value, keras.Optimizer | keras.Metric)
        return type(value).from_config(value.get_config()) if has_state else value

    if source.compiled:
        keras.Model.compile(model, **keras.tree.map_structure(fresh, compile_arguments(source)))


def add_forgotten_flags(config: Any, models: Sequence[keras.Layer]) -> None:
    """Add the boolean arguments that KerasHub's `models` omit from their configs, wherever those are in `config`.

    Its Llama omits that its head is tied, and then cannot load.
    """
    if isinstance(config, dict):
        for inner in config.values():
            add_forgotten_flags(inner, models)
        for model in (each for each in models if is_from("keras_hub", own_class(type(each)))):
            if config.get("class_name") == type(model).__name__ and config["config"].get("name") == model.name:
                arguments = inspect.signature(own_class(type(model)).__init__).parameters  # type: ignore[misc]
                flags = {name: getattr(model, name, None) for name in arguments}
                flags = {name: x for name, x in flags.items() if isinstance(x, bool)}
                config["config"] = flags | config["config"]


def is_language_model(model: Any) -> bool:
    """Whether it is a task that continues a text, and has no encoder."""
    return _is_a(model, "CausalLM") and not _is_a(model, "Seq2SeqLM")


def vocabulary_of(model: Any) -> Vocabulary | None:
    """None for a model without a tokenizer."""
    tokenizer = getattr(model.preprocessor, "tokenizer", None) if is_task(model) else None
    if tokenizer is None:
        return None
    if not (_is_a(tokenizer, "BytePairTokenizer") or _is_a(tokenizer, "SentencePieceTokenizer")):
        raise QATError(
            f"Only tokenizers of byte pairs and of SentencePiece can be exported, and not {type(tokenizer).__name__}. "
            "To export the model without a tokenizer, set its preprocessor to None."
        )
    tokens = getattr(tokenizer, "vocabulary", None) or tokenizer.get_vocabulary()
    ids = tokens if isinstance(tokens, dict) else {token: index for index, token in enumerate(tokens)}
    empty = model.preprocessor.generate_preprocess([""], sequence_length=2)
    start = _as_array(empty["token_ids"])[_as_array(empty["padding_mask"]).astype(bool)].tolist()
    samples = {text: _as_array(tokenizer(text)).tolist() for text in _SAMPLES}
    ends = [getattr(tokenizer, name, None) for name in ("end_token_id", "end_token2_id")]
    special = [token for token in tokenizer.special_tokens if token in ids]
    proto = getattr(tokenizer, "proto", None)
    pad = getattr(tokenizer, "pad_token_id", None)
    return Vocabulary(
        ids=dict(ids),
        special_tokens=special,
        merges=[merge for merge in getattr(tokenizer, "merges", ()) if "#version:" not in merge],
        split_pattern=getattr(tokenizer, "split_pattern", None) or _SPLIT_PATTERN,
        sentencepiece=proto,
        start_id=start[0] if start else None,
        end_ids=[int(end) for end in ends if end is not None],
        pad_id=pad if proto or pad in map(ids.get, special) else None,
        chat_template=getattr(tokenizer, "chat_template", None),
        # A small vocabulary cannot spell every text.
        samples={text: own for text, own in samples.items() if own and tokenizer.detokenize(own) == text},
    )


def _as_array(x: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(x)
