"""What one float16 training step asks of a GPU, over the float model's step. These are counts, not times.

TensorFlow traces the step as `fit` does. The GPU compiler of JAX's CUDA plugin then compiles it for an H100, which
it can do on a machine without one. Under a distribution strategy there is no XLA, so the ops of that graph count too.
"""

import argparse
import functools
import math
import multiprocessing
import os
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

# The compiler's description of an H100 SXM.
_DEVICE = {
    "cuda_compute_capability": "{major: 9}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_978_434_048,
}
_LAUNCHED = {"fusion", "custom-call", "copy", "sort", "select-and-scatter"}
# TensorFlow's ops that compute nothing.
_FREE = {"Const", "Identity", "IdentityN", "NoOp", "Placeholder", "ReadVariableOp", "StopGradient"}
_FREE |= {"Reshape", "Squeeze", "ExpandDims"}


class Counts(NamedTuple):
    kernels: int
    traffic: int
    memory: int
    ops: int


def with_step_of(model: Any, x: np.ndarray, callbacks: list[Any], use: Callable[[Any, Any], Any]) -> Any:
    """What `use(step, batch)` gives, at the moment when `fit` would trace its step."""
    import tensorflow as tf

    results = []

    def in_place_of_the_step(_: Any) -> dict[str, float]:
        results.append(use(model.train_step, (tf.constant(x), tf.zeros(len(x), "int32"))))
        model.stop_training = True
        return {"loss": 0.0}

    model.make_train_function()
    model.train_function = in_place_of_the_step
    model.make_train_function = lambda force=False: setattr(model, "train_function", in_place_of_the_step)
    model.fit(x[:8], np.zeros(8), batch_size=1, callbacks=callbacks, verbose=0)
    return results[0]


def ops_run(graph: Any) -> int:
    """A function's ops count at each call, and those of a branch's longer side."""
    functions = {function.signature.name: function.node_def for function in graph.library.function}

    @functools.cache
    def in_function(name: str) -> int:
        return sum(map(in_node, functions[name]))

    def in_node(node: Any) -> int:
        called = [value.func.name for value in node.attr.values() if value.func.name in functions]
        return max(map(in_function, called)) if called else node.op not in _FREE

    return sum(map(in_node, graph.node))


def traced(name: str, scheme: str, options: argparse.Namespace) -> tuple[str, int]:
    """The step as StableHLO, and the number of its ops without XLA."""
    import keras
    import tensorflow as tf

    import qat_plugin as qat

    keras.config.disable_interactive_logging()
    keras.config.set_dtype_policy("mixed_float16")
    model = getattr(keras.applications, name)(weights=None)
    x = np.random.default_rng(0).uniform(-1, 1, (options.batch, *model.input_shape[1:])).astype("float32")
    callbacks = []
    if scheme != "float":
        model = qat.quantize(model, scheme, calibration_data=x[:2])
        callbacks.append(qat.callbacks.QuantizationSchedule())
    optimizer = keras.optimizers.Adam(1e-4) if options.adam else keras.optimizers.SGD(1e-3, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=True)

    def both(step: Any, batch: Any) -> tuple[str, int]:
        program = tf.function(step, jit_compile=True).experimental_get_compiler_ir(batch)("stablehlo")
        return program, ops_run(tf.function(step).get_concrete_function(batch).graph.as_graph_def())

    return with_step_of(model, x, callbacks, both)


def compiled(program: str, cuda: str) -> tuple[str, int]:
    """The optimized HLO, and the bytes of its temporary buffers."""
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={cuda}"
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    import jax
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax.experimental.topologies import get_topology_desc

    # This loads the plugin.
    jax.devices()
    fields = " ".join(f"{key}: {value}" for key, value in _DEVICE.items())
    target = f"platform_name: 'CUDA' dnn_version_info {{major: 9 minor: 10}} gpu_device_info {{{fields}}}"
    target += " device_description_str: 'H100'"
    (gpu,) = get_topology_desc("H100", "cuda", target_config=target, topology="1x1x1").devices
    with mlir.make_ir_context():
        # TensorFlow leaves in one op that StableHLO lacks.
        module = mlir.ir.Module.parse(program.replace("mhlo.copy", "stablehlo.convert"))
        executable = gpu.client.compile(module, xla_client.DeviceList((gpu,)), compiler.get_compile_options(1, 1))
    return executable.hlo_modules()[0].to_string(), executable.get_compiled_memory_stats().temp_size_in_bytes


def size_of(shapes: str) -> int:
    """The bytes of arrays such as `(f16[8,32]{1,0}, pred[])`."""
    total = 0
    for dtype, sizes in re.findall(r"(\w+)\[([0-9,]*)\]", shapes):
        width = 1 if dtype == "pred" else int(re.findall(r"[0-9]+", dtype)[0]) // 8
        total += width * math.prod(int(size) for size in sizes.split(",") if size)
    return total


def launches(hlo: str) -> tuple[int, int]:
    """The kernels, and the bytes that they read and write. Of a conditional, the longer branch counts."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))

    def count(body: str) -> Counter[str]:
        total: Counter[str] = Counter()
        sizes: dict[str, int] = {}
        for name, shapes, op, operands, rest in re.findall(r"(%\S+) = (.+?) ([a-z-]+)\(([^)]*)\)(.*)", body):
            sizes[name] = size_of(shapes)
            if op == "conditional":
                branches = [count(bodies[branch]) for branch in re.findall(r"%[\w.-]+", rest)]
                total += max(branches, key=lambda branch: branch["kernels"])
            elif op in _LAUNCHED:
                read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
                total += {"kernels": 1, "bytes": read + sizes[name]}
        return total

    whole = count(bodies["ENTRY"])
    return whole["kernels"], whole["bytes"]


def in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """TensorFlow and JAX each have an XLA of their own, and the two do not share a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def counted(name: str, scheme: str, options: argparse.Namespace) -> Counts:
    program, ops = in_a_new_process(traced, name, scheme, options)
    hlo, memory = in_a_new_process(compiled, program, options.cuda)
    return Counts(*launches(hlo), memory, ops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["MobileNetV2", "ResNet50"], help="of keras.applications")
    parser.add_argument("--schemes", nargs="+", default=["w8a8", "w4a4"])
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--adam", action="store_true", help="in place of SGD with momentum")
    parser.add_argument("--cuda", default="/usr/local/cuda", help="a CUDA toolkit, for ptxas and libdevice")
    options = parser.parse_args()
    rows = []
    for name in options.models:
        plain = counted(name, "float", options)
        gigabytes = (f"{size / 1e9:.1f} GB" for size in (plain.traffic, plain.memory))
        rows.append([name, "float", str(plain.kernels), *gigabytes, str(plain.ops)])
        for scheme in options.schemes:
            pairs = zip(counted(name, scheme, options), plain, strict=True)
            rows.append([name, scheme, *(f"{ours / theirs:.2f}×" for ours, theirs in pairs)])
    from qat_plugin.tables import text_table

    print(text_table(["Model", "Scheme", "Kernels", "Memory traffic", "Memory", "Ops without XLA"], rows))


if __name__ == "__main__":
    main()
