import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import qat_plugin as qat
from tests.op_examples import EXAMPLES
from tests.shapes import channels_first, dicts_in_and_out
from tests.support import calibrated, error, once, outputs, randomize, residual_net, scales, throughout

LOADER = """
import sys
sys.modules["qat_plugin"] = None
import numpy, tensorflow as tf
serve = tf.saved_model.load("model").signatures["serving_default"]
numpy.save("y.npy", serve(images=tf.constant(numpy.load("x.npy")))["logits"])
"""


@pytest.mark.slow
def test_it_is_frozen_and_loads_without_the_package(tmp_path):
    qmodel, x = calibrated()
    qat.export(qmodel, tmp_path / "model", format="saved_model")
    saved = SavedModel.FromString((tmp_path / "model/saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    (body,) = [f.node_def for f in saved.library.function if any(node.op == "Conv2D" for node in f.node_def)]
    kinds = {node.name: node.op for node in body}
    quantizers = [node for node in body if node.op.startswith("FakeQuant")]
    assert sum(node.op.endswith("PerChannel") for node in quantizers) == 4
    assert {kinds[name.split(":")[0]] for node in quantizers for name in node.input[1:3]} == {"Const"}
    assert not {"ReadVariableOp", "Rsqrt", "FusedBatchNormV3"} & set(kinds.values())

    np.save(tmp_path / "x.npy", x[:3])
    subprocess.run([sys.executable, "-c", LOADER], cwd=tmp_path, check=True, capture_output=True)
    assert error(outputs(qmodel, x[:3]), [np.load(tmp_path / "y.npy")]) < 5e-3


def test_it_can_be_called_like_the_keras_model(tmp_path):
    qmodel, x = calibrated(dicts_in_and_out())
    qat.export(qmodel, tmp_path / "model", format="saved_model")
    result = tf.saved_model.load(str(tmp_path / "model"))(x)
    assert error([qmodel(x)["box"]], [result["box"]]) < 5e-3


def test_channels_first_runs_on_a_cpu(tmp_path):
    qmodel, x = calibrated(channels_first())
    assert qat.export(qmodel, tmp_path / "model", format="saved_model", validation_data=x).relative_error < 5e-3


def branches():
    image = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, padding="same", activation="silu")(image)
    x = layers.Concatenate()([layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(x), x * 3, image])
    x = layers.Conv2DTranspose(4, 3, 2, padding="same", activation="gelu")(layers.AveragePooling2D(4)(x))
    x = layers.AveragePooling2D(4)(layers.Conv2D(6, 3, padding="same", dilation_rate=2, groups=2)(x))
    return keras.Model(image, layers.Dense(3)(layers.Flatten()(x)))


def sequence():
    scales = keras.Input((8, 3))
    x = layers.SeparableConv1D(8, 3, strides=2)(layers.Conv1D(4, 3, padding="causal")(scales))
    x = layers.Conv1DTranspose(4, 3, 2)(x + layers.MultiHeadAttention(2, 4)(x, x))
    return keras.Model(scales, layers.Dense(3)(layers.LayerNormalization()(x)))


def tokens():
    """The converter writes a loop only for a fixed batch."""
    stack = layers.Embedding(5, 8, "he_normal"), layers.GRU(4), layers.Dense(3)
    return keras.Sequential([keras.Input((6,), 16, "int32"), *stack])


def volume():
    return keras.Sequential([keras.Input((4, 4, 4, 2)), layers.Conv3D(4, 2, activation="relu"), layers.Dense(3)])


def through_the_converter(folder, x):
    """The file's outputs, the types that its convolutions read, and the scales of its activations."""
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    file = tf.lite.Interpreter(model_content=converter.convert())
    run = file.get_signature_runner()
    (result,) = run(**dict.fromkeys(run.get_input_details(), x)).values()
    tensors, ops = {tensor["index"]: tensor for tensor in file.get_tensor_details()}, file._get_ops_details()
    types = {tensors[op["inputs"][0]]["dtype"] for op in ops if op["op_name"].endswith("CONV_2D")}
    return result, types, {tensors[op["outputs"][0]]["quantization"][0] for op in ops} - {0}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("build", "target", "scheme"),
    [
        (residual_net, "litert", "w4a8"),
        (branches, "tensorrt", "w4a4"),
        (branches, "litert", "w8a8"),
        once(branches, "onnxruntime", "w8a8"),
        once(branches, "litert", "w4a4"),
        once(branches, "tensorrt", qat.Scheme(weight_bits=4, activation_bits=None, per_channel=False)),
        (sequence, "litert", "w8a8"),
        once(sequence, "onnxruntime", "w4a4"),
        once(tokens, "litert", "w8a8"),
        once(residual_net, "litert", "w8a16"),
        once(volume, "tensorrt", "w8a8"),
        once(channels_first, "tensorrt", "w8a8"),
    ],
)
def test_it_passes_through_the_tflite_converter(build, target, scheme, tmp_path):
    qmodel, x = calibrated(randomize(build()), throughout(scheme), target=target)
    options = {"validation_data": x, "batch_size": qmodel.input_shape[0]}
    assert qat.export(qmodel, tmp_path / "model", format="saved_model", **options).relative_error < 0.02
    result, types, file_scales = through_the_converter(tmp_path / "model", x)
    # Integer values of under 8 bits are stored with a scale of one.
    assert all(np.isclose(scale, [*scales(qmodel), 1], rtol=1e-4).any() for scale in file_scales)
    # LiteRT's fixed-point kernels round a few values the other way, which a later norm or 4-bit quantizer enlarges.
    assert error(outputs(qmodel, x), [result]) < (0.03 if target == "litert" else 0.01)
    assert types == {np.int8} or (build, scheme) != (residual_net, "w4a8")


@pytest.mark.slow
def test_free_sizes_stay_free(tmp_path):
    stack = [layers.Conv2DTranspose(4, 3, (2, 3)), layers.Reshape((-1, 4)), layers.Dense(3)]
    model = keras.Sequential([keras.Input((None, None, 3)), *stack, layers.EinsumDense("btc,cde->btde", (None, 2, 2))])
    qmodel, x = calibrated(model)
    qat.export(qmodel, tmp_path / "model", format="saved_model")
    assert error(outputs(qmodel, x[:, :5]), [tf.saved_model.load(str(tmp_path / "model"))(x[:, :5])]) < 5e-3


@pytest.mark.slow
@pytest.mark.once
def test_every_kind_of_kernel(tmp_path):
    examples = [each for each in EXAMPLES if re.search("Conv[12]D|Dense", each.cls) and not each.has_channels_first]
    inputs = [keras.Input(example.shape, name=f"x{index}") for index, example in enumerate(examples)]
    model = keras.Model(inputs, [example.apply(x) for example, x in zip(examples, inputs, strict=True)])
    qmodel, x = calibrated(randomize(model))
    qat.export(qmodel, tmp_path / "model", format="saved_model")
    assert error(outputs(qmodel, x), tf.saved_model.load(str(tmp_path / "model"))(x)) < 1e-4
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "model"))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    run = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    found = run(**{f"x{index}": array for index, array in enumerate(x)})
    assert error(outputs(qmodel, x), [found[name] for name in qmodel.output_names]) < 0.01
