"""Write the folder, and have ONNX Runtime GenAI open it."""

import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from qat_plugin.errors import QATError
from qat_plugin.exporting.earlier_export import GENAI_CONFIG, GENAI_MODEL
from qat_plugin.exporting.genai import runtime
from qat_plugin.exporting.genai.chat import end_ids
from qat_plugin.exporting.genai.graph import INPUT_NAMES, OUTPUT_NAMES, with_cache
from qat_plugin.exporting.genai.tokenizer import tokenizer_files
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.onnx import runtime_file
from qat_plugin.exporting.onnx.runtime import start_worker
from qat_plugin.exporting.staging import data_file
from qat_plugin.exporting.worker import Hosted, Worker
from qat_plugin.ir.decoder import Decoder, Vocabulary

# A lookup still takes it, as the last row.
_NO_TOKEN = -1


def write(job: Job, path: Path) -> Artifact:
    assert job.decoder is not None
    path.mkdir()
    artifact = _write_model(with_cache(job, job.decoder), path)
    files = tokenizer_files(job.vocabulary) if job.vocabulary else {}
    files[GENAI_CONFIG] = _config(job.decoder, job.vocabulary)
    for name, content in files.items():
        (path / name).write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")
    with start_worker().stopped_on_error() as worker:
        runner = Hosted(runtime.Runner, str(path))
        worker.host(runner)
        if job.vocabulary:
            _check_tokenizer(worker, runner, job.vocabulary)
    return replace(
        artifact,
        run=None,
        run_qvalues=None,
        float_file=None,
        generate=functools.partial(worker.call, runtime.Runner.generate, runner),
        runtime=runtime.NAME,
        details=artifact.details | {"Tokenizer": _described(files.get("tokenizer_config.json"))},
    )


def _write_model(job: Job, folder: Path) -> Artifact:
    """The checks leave files beside the model, so it is written elsewhere."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, start_worker() as worker:
        file = Path(scratch, GENAI_MODEL)
        artifact = runtime_file.write(worker, job, file)
        for written in filter(Path.exists, [file, data_file(file)]):
            written.rename(folder / written.name)
    return artifact


def _config(decoder: Decoder, vocabulary: Vocabulary | None) -> dict[str, Any]:
    attention = decoder.attentions[0]
    # The runtime needs an end token. Without a tokenizer it gets the one that KerasHub pads with.
    ends = (vocabulary and end_ids(vocabulary)) or [0]
    model = {
        "type": "decoder",
        "context_length": decoder.length,
        "vocab_size": decoder.vocabulary_size,
        "eos_token_id": ends,
        "pad_token_id": _pad_id(vocabulary, ends),
        "decoder": {
            "filename": GENAI_MODEL,
            "session_options": {"provider_options": []},
            "inputs": INPUT_NAMES,
            "outputs": OUTPUT_NAMES,
            "num_hidden_layers": len(decoder.attentions),
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.key_heads,
            "head_size": attention.head_size,
        },
    }
    if vocabulary and vocabulary.start_id is not None:
        model["bos_token_id"] = vocabulary.start_id
    search = {"max_length": decoder.length, "do_sample": False, "past_present_share_buffer": True}
    return {"model": model, "search": search}


def _pad_id(vocabulary: Vocabulary | None, ends: list[int]) -> int:
    """In a batch of prompts, the runtime takes this token for padding wherever it stands. So no text may have it."""
    if vocabulary is None or vocabulary.pad_id is None or vocabulary.pad_id in (vocabulary.start_id, *ends):
        return _NO_TOKEN
    return vocabulary.pad_id


def _check_tokenizer(worker: Worker, runner: Hosted, vocabulary: Vocabulary) -> None:
    found = worker.call(runtime.Runner.encode, runner, list(vocabulary.samples))
    for (text, expected), ids in zip(vocabulary.samples.items(), found, strict=True):
        if ids != expected:
            raise QATError(
                f"{runtime.NAME} makes {ids} of {text!r}, and the task's tokenizer {expected}. To export the model "
                "without a tokenizer, set its preprocessor to None."
            )


def _described(config: dict[str, Any] | None) -> str:
    if config is None:
        return "none, as the model has none. Token 0 ends a text"
    text = "the task's, with a chat template" if "chat_template" in config else "the task's"
    if start := config.get("bos_token"):
        text += f". The task starts a prompt with {start}, and the runtime's encode does not: put bos_token_id first"
    return text
