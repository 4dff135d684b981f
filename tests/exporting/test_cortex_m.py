"""A microcontroller's file holds nothing that CMSIS-NN gets wrong, and loads in the arena that is reported.

The faults were seen on an emulated Cortex-M4 and M55. Here, the reference kernels show that each way round computes the
same, and the file's structure shows that it was taken.
"""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.exporting.devices import arena
from qat_plugin.exporting.litert.cmsis import repair_for_cmsis
from qat_plugin.exporting.litert.flatbuffer import Builder, schema
from qat_plugin.exporting.litert.runtime import Runner
from qat_plugin.numerics.qtype import QParams
from qat_plugin.platforms import why_not_here
from tests.exporting.tflite_files import OP_NAMES, opened, versions
from tests.shapes import chain
from tests.support import calibrated, randomize, throughout

pytestmark = pytest.mark.once
needs_micro = pytest.mark.skipif(bool(why_not_here("micro")), reason=str(why_not_here("micro")))
TYPE = schema.TensorType
BYTES, WIDE = QParams(0.1, 100), QParams(2**-15, 0, True)
FOUR_AXES = "BATCH_MATMUL", "FULLY_CONNECTED", "MAXIMUM", "MINIMUM", "PAD", "PADV2", "TRANSPOSE"


def faults(content):
    model = opened(content)
    found = set()
    for graph in model.subgraphs:
        for op in graph.operators:
            name = OP_NAMES[model.operatorCodes[op.opcodeIndex].builtinCode]
            inputs = [graph.tensors[index] for index in op.inputs]
            x, kernel, result = inputs[0], inputs[:2][-1], graph.tensors[op.outputs[0]]
            is_packed_or_wide = kernel.type == TYPE.INT4 or x.type == TYPE.INT16
            is_dense, is_convolution = name == "FULLY_CONNECTED", name == "CONV_2D"
            conditions = {
                "axes": name in FOUR_AXES and len(result.shape) > 4,
                "dense": is_dense and is_packed_or_wide,
                "one scale": is_dense and len(result.shape) > 2 and len(kernel.quantization.scale) == 1,
                "row": name.endswith("CONV_2D") and x.shape[1] == kernel.shape[1] == 1 < kernel.shape[2],
                "groups": is_convolution and is_packed_or_wide and x.shape[3] != kernel.shape[3],
                "transposed": name == "TRANSPOSE_CONV",
                "inputs": name == "CONCATENATION" and len(inputs) > 10,
            }
            found |= {fault for fault, holds in conditions.items() if holds}
    return found


def awkward():
    sequence, image = keras.Input((11, 4)), keras.Input((3, 4, 12))
    x = layers.DepthwiseConv1D(3, 2, depth_multiplier=2)(layers.Conv1D(4, 3, 2, "same")(sequence))
    x = layers.Conv1DTranspose(4, 3, 2, "same")(x)
    y = layers.Conv2D(24, (2, 3), padding="same", groups=12, activation="relu6")(image)
    y = layers.Dense(3)(layers.Permute((1, 2, 4, 3))(layers.Reshape((3, 4, 2, 12))(y)))
    y = layers.Conv2DTranspose(2, (4, 5), (2, 3), "same", activation="relu6")(layers.Reshape((3, 4, 36))(y))
    return randomize(keras.Model([sequence, image], [layers.Dense(1)(x), layers.GRU(3)(x), y]))


@needs_micro
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("scheme", "avoided"),
    [("w4a8", {"dense", "row", "groups", "transposed", "axes"}), ("w8a8", {"one scale"}), ("w8a16", {"groups"})],
)
def test_the_file_goes_round_each_fault_and_a_plain_file_does_not(scheme, avoided, tmp_path):
    qmodel, x = calibrated(awkward(), throughout(scheme), target="litert")
    report = qat.export(qmodel, tmp_path / "m.tflite", device="micro", validation_data=x, allow_damage=True)
    assert "match" in report.details["Layer by layer"]
    assert not faults(report.path.read_bytes())
    plain = qat.export(qmodel, tmp_path / "plain.tflite", format="litert", batch_size=1, allow_damage=True)
    assert faults(plain.path.read_bytes()) >= avoided
    assert plain.arena_bytes is plain.flash_bytes is None


@needs_micro
@pytest.mark.slow
def test_ops_that_micro_lacks_in_16_bits_give_the_models_integers(tmp_path):
    image = keras.Input((2, 3, 4))
    x = layers.UpSampling2D(2, interpolation="bilinear")(layers.Dense(4)(image))
    x = ops.pad(ops.swapaxes(layers.Dense(3)(x), 1, 2), ((0, 0), (1, 1), (0, 1), (0, 0)), "reflect")
    x = ops.take(layers.Dense(3)(x), np.int32([3, 0]), 1)
    model = randomize(keras.Model(image, layers.Dense(2)(layers.GlobalMaxPooling2D()(x))))
    qmodel, data = calibrated(model, "w8a16", target="litert")
    report = qat.export(qmodel, tmp_path / "m.tflite", device="micro", validation_data=data)
    assert "match" in report.details["Layer by layer"]
    assert report.relative_error < 1e-3


def transposition(order):
    return lambda builder, x: builder.op(
        "TRANSPOSE", [x, builder.integers(order)], tuple(x.shape[axis] for axis in order), x.kind
    )


def padding(builder, x):
    widths = [(1, 0), (0, 0), (0, 2), (0, 0), (1, 1)]
    shape = tuple(size + sum(both) for size, both in zip(x.shape, widths, strict=True))
    return builder.op("PADV2", [x, builder.integers(widths), builder.qvalues(7, x.kind)], shape, x.kind)


def maximum(builder, x, y):
    return builder.each("MAXIMUM", x, y)


def product(builder, x, y):
    return builder.op("BATCH_MATMUL", [x, y], (*x.shape[:-1], y.shape[-1]), QParams(2.0, 128))


def joining(builder, *parts):
    return builder.op("CONCATENATION", parts, (2, sum(x.shape[1] for x in parts)), BYTES, axis=-1)


def softmax(builder, x):
    return builder.op("SOFTMAX", [x], x.shape, WIDE, beta=1.0)


def before_and_after(emit, shapes, kind=BYTES):
    builder = Builder()
    builder.layer = "odd"
    inputs = {f"x{index}": builder.tensor(shape, kind) for index, shape in enumerate(shapes)}
    outputs = {"y": emit(builder, *inputs.values())}
    before = builder.finish(inputs, outputs)
    repair_for_cmsis(builder)
    return before, builder.finish(inputs, outputs)


@pytest.mark.parametrize(
    ("emit", "shapes", "written"),
    [
        (transposition([0, 1, 2, 4, 3]), [(1, 3, 4, 2, 5)], [(12, 5, 2)]),
        (transposition([0, 1, 3, 2, 4, 5]), [(1, 2, 3, 4, 5, 2)], [(2, 4, 3, 10)]),
        (transposition([4, 0, 3, 2, 1]), [(2, 3, 4, 5, 6)], [(1, 6, 120, 1), (12, 5, 12, 1), (60, 4, 3, 1)]),
        (transposition([0, 1]), [(3, 4)], []),
        (transposition([0, 1, 2, 3]), [(1, 2, 3, 4)], []),
        (transposition([0, 1, 3, 2]), [(1, 1, 8, 9400)], [(1, 9400, 8)]),
        (transposition([0, 3, 1, 2]), [(1, 2, 3, 4)], [(1, 4, 2, 3)]),
        (padding, [(1, 2, 3, 2, 2)], [(1, 2, 24), (4, 5, 4), (40, 4, 1)]),
        (maximum, [(1, 3, 5, 2), (1, 3, 1, 1)], [(3, 10)]),
        (maximum, [(1, 2, 3, 4, 5), (4, 1)], [(6, 4, 5)]),
        (maximum, [(1, 2, 3, 4, 5), ()], [(120,)]),
        (product, [(2, 3, 4, 2, 5), (4, 5, 3)], [(6, 4, 2, 3)]),
        (joining, [(2, 1)] * 21, [(2, 10), (2, 10), (2, 21)]),
        (softmax, [(2, 3, 1)], [(6, 1), (6, 1)]),
    ],
)
def test_an_op_on_other_shapes_gives_the_same_values(emit, shapes, written):
    before, after = before_and_after(emit, shapes, WIDE if emit is softmax else BYTES)
    model = opened(after)
    graph = model.subgraphs[0]
    work = [op for op in graph.operators if OP_NAMES[model.operatorCodes[op.opcodeIndex].builtinCode] != "RESHAPE"]
    assert [tuple(graph.tensors[op.outputs[0]].shape) for op in work] == written
    assert ("MAXIMUM" in versions(after)) == (emit in (maximum, softmax))
    rng = np.random.default_rng(0)
    inputs = [rng.normal(0, 4, shape).astype("float32") for shape in shapes]
    np.testing.assert_array_equal(*(Runner(content, delegate=False).run(inputs)[0] for content in (before, after)))


@needs_micro
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("shape", "apply", "reason"),
    [
        ((70_000, 1), layers.Conv1D(2, 3, name="odd"), "CONV_2D of 'odd': an axis has over 65,535 values"),
        (
            (2, 2, 2, 2, 2),
            lambda x: layers.Maximum(name="odd")([x, ops.mean(x, (2, 4), keepdims=True)]),
            "MAXIMUM of 'odd': it broadcasts along too many separate axes",
        ),
    ],
)
def test_what_has_no_way_round_is_refused_by_quantize(shape, apply, reason):
    x = keras.Input(shape)
    model = keras.Model(x, layers.Dense(2)(apply(layers.Dense(shape[-1])(x))))
    with pytest.raises(qat.QATError, match=reason):
        qat.quantize(model, device="micro")


def many_small_ops():
    return chain((4,), *(layers.Dense(3, "mish") for _ in range(6)))


def many_channels():
    return chain((1, 1, 2), layers.Conv2D(2000, 1))


def depthwise():
    return chain((6, 6, 2), layers.DepthwiseConv2D(5, padding="same"))


@needs_micro
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("build", "least"), [(depthwise, 13_040), (many_small_ops, 5_584), (many_channels, 40_800)])
def test_the_arena_holds_what_loading_and_helium_need_and_little_more(build, least, tmp_path):
    """`least` is the smallest arena in which the emulated M55 loads the file."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    report = qat.export(calibrated(build(), target="litert")[0], tmp_path / "m.tflite", device="micro")
    content = report.path.read_bytes()
    assert report.flash_bytes == len(content)
    assert report.details["Arena"].startswith(f"{report.arena_bytes:,} bytes")
    Interpreter.from_bytes(content, arena_size=report.arena_bytes).invoke()
    assert least <= report.arena_bytes < 1.25 * least + 2000


@needs_micro
def test_the_plan_of_the_head_is_the_interpreters(tmp_path, capfd):
    """Without convolutions, the plainest core has the scratch buffers of the reference kernels."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    x = inputs = keras.Input((20, 30))
    for units in 50, 70, 20:
        x = layers.Concatenate()([layers.Dense(units, "relu")(x), ops.mean(x, 2, keepdims=True), inputs])
    qmodel, _ = calibrated(keras.Model(inputs, layers.GRU(9, return_sequences=True)(x)), target="litert")
    content = qat.export(qmodel, tmp_path / "m.tflite", device="npu", batch_size=1).path.read_bytes()
    Interpreter.from_bytes(content, arena_size=2**20).print_allocations()
    head = int(re.search(r"head (\d+) bytes", capfd.readouterr().err)[1])
    assert arena.head_bytes(opened(content), arena.Core()) == head
