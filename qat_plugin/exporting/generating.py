"""Which exports get a decoder with a cache, and what keeps a model from having one. `quantize` asks the same."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from qat_plugin.decompose.formulas import is_attention
from qat_plugin.decompose.splitting import split
from qat_plugin.decompose.table import Stage
from qat_plugin.errors import QATError, warn
from qat_plugin.exporting.decoding.probes import NoDecoder
from qat_plugin.exporting.decoding.rewriting import decoder_of
from qat_plugin.exporting.importing import inputs_of, job_for, program_of
from qat_plugin.exporting.job import Job
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.ir.decoder import Decoder
from qat_plugin.ir.program import Program
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import layers_of, target_of
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.inference import in_precision
from qat_plugin.tracing.tasks import is_language_model, vocabulary_of

# By format, the most tokens in a text if the user names no number. LiteRT attends over all of the cache, full or not.
_LENGTHS = {"onnx_genai": 2048, "litert": 1024}
_FORMATS = {"onnxruntime": "onnx_genai", "litert": "litert"}
# It is enough to tell whether there is a decoder.
_TRIAL_LENGTH = 64
# ONNX Runtime's attention takes heads in multiples of this.
_HEAD_UNIT = 8
_GENAI_REFUSES = (
    'format="onnx_genai" cannot hold this model. {} format="onnx" writes its forward pass, without a cache.'
)
_LITERT_HAS_NO_CACHE = "The litert file of this model has one forward pass, and no cache for generating. {}"


def generating_job(qmodel: keras.Model, graph: Graph, format: str, input_shape: Any, **options: Any) -> Job | None:
    """None where the file is to have the forward pass. `input_shape` has the most tokens in a text."""
    is_wanted = format == "litert" and is_language_model(qmodel) and options["batch_size"] in (None, 1)
    if format != "onnx_genai" and (not is_wanted or options["device"] or options["metadata"]):
        return None
    length = _length_in(input_shape)
    try:
        _check_scheme(format, qmodel)
        graph = split(graph, Stage.PRIMITIVES, is_attention)
        job = job_for(graph, input_shape=None, **options | {"batch_size": None})
        decoder = _decoder_for(format, job.program, length or _LENGTHS[format])
    except NoDecoder as error:
        if format == "onnx_genai":
            raise QATError(_GENAI_REFUSES.format(error)) from error
        warn(_LITERT_HAS_NO_CACHE.format(error))
        return None
    if length and decoder.length < length:
        raise QATError(f"input_shape asks for {length} tokens, but the model takes at most {decoder.length}.")
    return replace(job, decoder=decoder, vocabulary=vocabulary_of(qmodel) if format == "onnx_genai" else None)


def foretell(qmodel: keras.Model) -> str | None:
    """What the target's export of a language model will say, if it will not generate."""
    format = _FORMATS.get(target_of(qmodel).name)
    if format is None:
        return None
    try:
        _check_scheme(format, qmodel)
        graph = split(in_precision(trace_quantized(qmodel, "quantize"), "float32"), Stage.PRIMITIVES, is_attention)
        _decoder_for(format, program_of(graph, inputs_of(graph, None, None), reads_weights=False), _TRIAL_LENGTH)
        if format == "onnx_genai":
            vocabulary_of(qmodel)
    except NoDecoder as error:
        return (_GENAI_REFUSES if format == "onnx_genai" else _LITERT_HAS_NO_CACHE).format(error)
    except QATError as error:
        return f'export will refuse this model in format="{format}". {error}'
    return None


def _length_in(input_shape: Any) -> int | None:
    if input_shape is None:
        return None
    shapes = input_shape.values() if isinstance(input_shape, Mapping) else [input_shape]
    lengths = [shape[0] if isinstance(shape, Sequence) and len(shape) == 1 else None for shape in shapes]
    if not all(isinstance(length, int) and length > 1 and length == lengths[0] for length in lengths):
        raise QATError(f"For a language model, input_shape has the most tokens in a text, as (4096,): {input_shape}.")
    return lengths[0] if lengths else None


def _check_scheme(format: str, qmodel: keras.Model) -> None:
    if format == "litert" and layers_of(qmodel, Quantizer):
        raise NoDecoder('Only a scheme of weights alone, such as "w4-block" or "w8", gives it one.')


def _decoder_for(format: str, program: Program, length: int) -> Decoder:
    decoder = decoder_of(program, length)
    sizes = {(op.key_heads, op.head_size) for op in decoder.attentions}
    if format == "onnx_genai" and (len(sizes) > 1 or any(size % _HEAD_UNIT for _, size in sizes)):
        raise NoDecoder(
            f"The runtime needs the same heads in every layer, whose size is a multiple of {_HEAD_UNIT}. The number "
            f"and size of this model's are {sorted(sizes)}."
        )
    return decoder
