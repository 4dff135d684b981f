"""A task's tokenizer as the two files of Hugging Face's format, which ONNX Runtime GenAI reads."""

import base64
import importlib
from typing import Any

from qat_plugin.exporting.genai.chat import chat_format
from qat_plugin.ir.decoder import Vocabulary

# What SentencePiece has in place of a space.
_SPACE = "▁"


def tokenizer_files(vocabulary: Vocabulary) -> dict[str, Any]:
    """The content of each, by its name."""
    tokens = {index: token for token, index in vocabulary.ids.items()}
    chat = chat_format(vocabulary)
    special = {*vocabulary.special_tokens, *(chat.markers if chat else ())}
    tokenizer, config = _sentencepiece(vocabulary) if vocabulary.sentencepiece else _byte_pairs(vocabulary)
    added = sorted({*tokenizer["added_tokens"], *special})
    tokenizer["added_tokens"] = [_added(token, vocabulary.ids[token], is_special=token in special) for token in added]
    config |= {"add_bos_token": vocabulary.start_id is not None, "add_eos_token": False}
    if vocabulary.start_id is not None:
        config["bos_token"] = tokens[vocabulary.start_id]
    if vocabulary.end_ids:
        config["eos_token"] = config["pad_token"] = tokens[vocabulary.end_ids[0]]
    template = vocabulary.chat_template or (chat and chat.template)
    # The runtime has no templates for the other kind.
    if template and tokenizer["model"]["type"] == "BPE":
        config["chat_template"] = template
    return {"tokenizer.json": {"version": "1.0", **tokenizer}, "tokenizer_config.json": config}


def _added(token: str, index: int, *, is_special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": token, "special": is_special, **flags}


def _byte_pairs(vocabulary: Vocabulary) -> tuple[dict[str, Any], dict[str, Any]]:
    split = {"type": "Split", "pattern": {"Regex": vocabulary.split_pattern}, "behavior": "Isolated", "invert": False}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    tokenizer = {
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocabulary.ids, "merges": [merge.split(" ") for merge in vocabulary.merges]},
    }
    return tokenizer, {"tokenizer_class": "GPT2Tokenizer"}


def _sentencepiece(vocabulary: Vocabulary) -> tuple[dict[str, Any], dict[str, Any]]:
    # KerasHub brings it.
    schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    proto = schema.ModelProto.FromString(vocabulary.sentencepiece)
    unknown = proto.pieces[proto.trainer_spec.unk_id].piece
    own = [each.piece for each in proto.pieces if each.type == each.USER_DEFINED]
    normalizers: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if proto.normalizer_spec.add_dummy_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if table := proto.normalizer_spec.precompiled_charsmap:
        normalizers.insert(0, {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        # Of the runtime's classes, this one merges across the whole text, as SentencePiece does.
        name = "GemmaTokenizer"
        model = {"type": "BPE", "vocab": vocabulary.ids, "merges": _merges(proto.pieces), "unk_token": unknown}
    else:
        name = "T5Tokenizer"
        scored = [[each.piece, each.score] for each in proto.pieces]
        model = {"type": "Unigram", "vocab": scored, "unk_id": proto.trainer_spec.unk_id}
    # The runtime cuts these out of a text first. It would not find a space in one, and starts a word after each.
    whole = [token for token in own if len(token) > 1 and _SPACE not in token]
    tokenizer = {
        "added_tokens": whole,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"byte_fallback": proto.trainer_spec.byte_fallback},
    }
    return tokenizer, {"tokenizer_class": name, "unk_token": unknown}


def _merges(pieces: Any) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a piece, and first those that make the best one."""
    scores = {each.piece: each.score for each in pieces if each.type in (each.NORMAL, each.USER_DEFINED)}
    best_first = sorted(scores, key=scores.__getitem__, reverse=True)
    halves = ((piece[:cut], piece[cut:]) for piece in best_first for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in scores and right in scores]
