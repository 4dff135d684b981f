"""Run a `.tflite` file in LiteRT's interpreter, which is for a worker only: it aborts on some files."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from qat_plugin.exporting.worker import Worker

NAME = f"LiteRT {version('ai-edge-litert')}"
_REMEDY = (
    "It cannot run the file. Look in summary(qmodel) for a range far from its neighbours', and scale that layer's "
    'values; or use target="onnxruntime".'
)


def start_worker() -> Worker:
    return Worker(NAME, _REMEDY, __name__)


class Runner:
    """On one thread, and with the XNNPACK delegate, as the interpreter comes, unless `delegate` is off."""

    def __init__(self, content: bytes, *, delegate: bool = True) -> None:
        kernels = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
        self.inputs = self.interpreter.get_input_details()
        self.outputs = self.interpreter.get_output_details()
        self._shapes: list[tuple[int, ...]] = []

    def allocate(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes != self._shapes:
            for details, shape in zip(self.inputs, shapes, strict=True):
                self.interpreter.resize_tensor_input(details["index"], shape)
            self.interpreter.allocate_tensors()
            self._shapes = shapes

    def run_raw(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.allocate([array.shape for array in inputs])
        for details, array in zip(self.inputs, inputs, strict=True):
            self.interpreter.set_tensor(details["index"], array)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(details["index"]) for details in self.outputs]

    def encode(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [encoded(array, details) for array, details in zip(inputs, self.inputs, strict=True)]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From and to float32, whatever the file takes."""
        return list(map(decoded, self.run_raw(self.encode(inputs)), self.outputs))


def _zeros_for(runner: Runner) -> list[np.ndarray]:
    return [np.zeros(details["shape"], details["dtype"]) for details in runner.inputs]


def run_on_zeros(content: bytes) -> None:
    runner = Runner(content)
    runner.run_raw(_zeros_for(runner))


def inspect(runner: Runner, content: bytes) -> tuple[list[str], dict[str, tuple[float, int]]]:
    """Run the file once. Gives the names of its ops, and the scale and zero point of each input and output."""
    runner.run_raw(_zeros_for(runner))
    ops = [op["op_name"] for op in Runner(content, delegate=False).interpreter._get_ops_details()]
    return ops, {details["name"]: details["quantization"] for details in (*runner.inputs, *runner.outputs)}


def output_qvalues(content: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    runner = Runner(content)
    return runner.run_raw(runner.encode(inputs))


def run_with_both_kernels(content: bytes, qvalues: np.ndarray) -> list[np.ndarray]:
    """The one output, from XNNPACK and from the interpreter's own kernels."""
    return [Runner(content, delegate=delegate).run_raw([qvalues])[0] for delegate in (True, False)]


def encoded(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero_point = details["quantization"]
    if scale and details["dtype"] in (np.int8, np.int16):
        ends = np.iinfo(details["dtype"])
        values = np.clip(np.round(values / scale) + zero_point, ends.min, ends.max)
    return values.astype(details["dtype"])


def decoded(qvalues: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero_point = details["quantization"]
    return (qvalues.astype(np.float32) - zero_point) * np.float32(scale) if scale else qvalues


class Generator:
    """Runs the two signatures of a language model's file."""

    def __init__(self, content: bytes) -> None:
        self._interpreter = Interpreter(model_content=content)
        self._prefill = self._interpreter.get_signature_runner("prefill")
        self._decode = self._interpreter.get_signature_runner("decode")

    def generate(self, prompt: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """So many greedy tokens, and the logits that each was chosen by."""
        specs = self._prefill.get_input_details()
        chunk = specs["token_ids"]["shape"][1]
        names = specs.keys() - {"token_ids", "position"}
        cache = {name: np.zeros(specs[name]["shape"], np.float32) for name in names}

        def run(signature: Any, ids: Sequence[int], start: int, size: int) -> dict[str, np.ndarray]:
            padded = np.resize(ids, (1, size)).astype(specs["token_ids"]["dtype"])
            results = signature(token_ids=padded, position=np.array([start], np.int32), **cache)
            for name, held in cache.items():
                held[:, :, start : start + len(ids)] = results[f"new_{name}"][:, :, : len(ids)]
            return results

        tokens = list(prompt)
        for start in range(0, len(tokens) - 1, chunk):
            run(self._prefill, tokens[:-1][start : start + chunk], start, chunk)
        logits = []
        for _ in range(count):
            logits.append(run(self._decode, tokens[-1:], len(tokens) - 1, 1)["logits"].ravel())
            tokens.append(logits[-1].argmax())
        return np.array(tokens[len(prompt) :]), np.stack(logits)
