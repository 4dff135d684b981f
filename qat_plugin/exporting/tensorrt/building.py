"""From an ONNX model to an engine that is shown to be quantized and, where this machine can, is ready to run."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from qat_plugin.errors import QATError, some, warn
from qat_plugin.exporting.signature import BatchSizes
from qat_plugin.exporting.tensorrt.network import Built, Network, Ranges
from qat_plugin.exporting.tensorrt.precisions import INT8, UNTOLD
from qat_plugin.exporting.tensorrt.runtime import LoadedEngine
from qat_plugin.exporting.tensorrt.toolkit import Toolkit, toolkit
from qat_plugin.exporting.worker import Hosted, Worker

DOES_NOT_LOAD = "it does not load here."
UNKNOWN_PRECISION = "Layers of unknown precision"
_TOOLKIT = Hosted(toolkit)


@dataclass
class Engine:
    content: bytes
    details: dict[str, str]
    # The quantized convolutions and matrix products that run on quantized values, and for the others the reason.
    integer_ops: list[str] = field(default_factory=list)
    float_ops: dict[str, str] = field(default_factory=dict)
    # The ops whose precision TensorRT does not report.
    untold_ops: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    # None where this machine cannot run it.
    run: functools.partial | None = None
    milliseconds: functools.partial | None = None


def start_worker() -> Worker:
    """In a process of its own, TensorRT cannot abort the caller's, and gives the GPU's memory back."""
    return Worker("TensorRT", 'trtexec may tell more, on the file of format="onnx".', __name__)


def check_builder(worker: Worker) -> None:
    """Raise unless an engine can be built here, and warn if this machine's GPU will not run it."""
    if misfit := worker.call(Toolkit.misfit, _TOOLKIT):
        warn(f"The engine will be for other GPUs: {misfit}")


def require_block_sizes(worker: Worker, sizes: Mapping[str, int]) -> None:
    worker.call(Toolkit.require_block_sizes, _TOOLKIT, sizes)


class Builder:
    """Reads the model at once, so that its `signature` can be checked before the minutes that a build may take."""

    def __init__(
        self, worker: Worker, model: bytes | str, batch_sizes: BatchSizes | None, ranges: Ranges | None = None
    ) -> None:
        self._worker = worker
        self._network = Hosted(Network, model, batch_sizes, ranges)
        self.signature = worker.call(Network.signature, self._network)

    def build(self, allow_fallback: bool) -> Engine:
        worker = self._worker
        built = worker.call(Network.build, self._network)
        if built.handicap:
            warn(f"TensorRT could not try all of its kernels. {built.handicap}")
        details = worker.call(Toolkit.details, _TOOLKIT, built.least_capability)
        details |= {"Batch size": str(self.signature.batch_sizes)} | _attention_note(built)
        engine = Engine(built.content, details)
        is_rtx = details["Builder"].startswith("tensorrt_rtx")
        types = built.types
        source = "the builder's log"
        lists_every_op = is_rtx
        if loaded := self._load(engine, built):
            engine.run = functools.partial(worker.call, LoadedEngine.run, loaded)
            engine.milliseconds = functools.partial(worker.call, LoadedEngine.milliseconds, loaded)
            if not is_rtx and (inspected := self._inspect(loaded, engine)) is not None:
                types = inspected | {tag: types[tag] for tag in types if inspected.get(tag, UNTOLD) == UNTOLD}
                source = "the engine inspector"
                lists_every_op = True
        details["Precisions from"] = source
        _sort_ops(engine, built, types, missing=None if lists_every_op else UNTOLD)
        _require_int8(engine, built, is_rtx, allow_fallback)
        return engine

    def _inspect(self, loaded: Hosted, engine: Engine) -> dict[str, str] | None:
        try:
            return self._worker.call(LoadedEngine.types, loaded)
        except QATError as error:
            engine.not_checked.append(f"What the engine inspector says. {error}")
            return None

    def _load(self, engine: Engine, built: Built) -> Hosted | None:
        loaded = Hosted(LoadedEngine, engine.content, self.signature)
        if not (reason := self._worker.call(Toolkit.why_not_run, _TOOLKIT, built.least_capability)):
            try:
                self._worker.host(loaded)
                return loaded
            except QATError as error:
                reason = f"{DOES_NOT_LOAD} {error}"
                warn(f"The engine is kept, but was not run, as {reason}")
        engine.not_checked.append(f"The engine's outputs and latency. It was not run, as {reason}")
        return None


def _attention_note(built: Built) -> dict[str, str]:
    if not built.attentions:
        return {}
    kinds = Counter(filter(None, built.attentions.values()))
    note = f"{kinds.total()} of {len(built.attentions)} fused"
    note += "".join(f", {count} in {kind}" for kind, count in kinds.items())
    if apart := [name for name, kind in built.attentions.items() if not kind]:
        note += f". The builder's log shows no fused kernel for {some(apart)}; in float, that takes float16=True"
    return {"Attention": note}


def _sort_ops(engine: Engine, built: Built, types: dict[str, str], missing: str | None) -> None:
    for product in built.products:
        kind = types.get(product.tag, missing)
        if kind == product.type:
            engine.integer_ops.append(product.name)
        elif kind == UNTOLD:
            engine.untold_ops.append(product.name)
        else:
            source = engine.details["Precisions from"]
            engine.float_ops[product.name] = f"the builder chose {kind}" if kind else f"missing from {source}"
    kinds = Counter(product.type for product in built.products if product.name in engine.integer_ops)
    if kinds.keys() - {INT8}:
        engine.details["Kernels"] = ", ".join(f"{count} in {kind}" for kind, count in kinds.items())
    if engine.untold_ops:
        engine.details[UNKNOWN_PRECISION] = str(len(engine.untold_ops))
        note = f"Whether these layers are INT8, which TensorRT did not tell: {some(engine.untold_ops)}."
        engine.not_checked.append(note)
        warn(f"Not checked: {note}")


def _require_int8(engine: Engine, built: Built, is_rtx: bool, allow_fallback: bool) -> None:
    known = {product.name for product in built.products if is_rtx and product.is_transposed} & engine.float_ops.keys()
    unexpected = {name: reason for name, reason in engine.float_ops.items() if name not in known}
    if unexpected and not allow_fallback:
        wanted = {product.type.upper() for product in built.products if product.name in unexpected}
        raise QATError(
            f"TensorRT did not build these layers in {' or '.join(sorted(wanted))}: {unexpected}. To accept that, "
            "pass allow_fallback=True or --allow-fallback."
        )
    engine.float_ops.update(dict.fromkeys(known, "TensorRT-RTX has no INT8 transposed convolution"))
