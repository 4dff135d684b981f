"""Files for a phone, in LiteRT's GPU accelerator: it gives the CPU's answers, and takes the ops that `export` says."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from benchmarks import accelerator
from qat_plugin.exporting.litert import gpu
from tests.op_examples import EXAMPLES
from tests.support import error, inputs_for, randomize
from tests.test_tables import REFUSED, model_of, one_of_each_op, runs_in_float
from tests.transformers import encoder, language_model, token_ids

pytestmark = [
    pytest.mark.slow,
    pytest.mark.once,
    pytest.mark.allow_minor_warnings,
    pytest.mark.usefixtures("without_mending", "without_float_file"),
]
PER_FILE = 40
# Values that round the other way move the outputs this far. A wrong op moves them by a third or more.
TIES = 0.05
# The accelerator runs only one stretch of a file. An op that it lacks would hide the ops behind it, so these examples
# have a file each.
LACKING = {
    "this kind of GATHER": {"Embedding"},
    "this kind of STRIDED_SLICE": {"GetItem", "GetItem 3", "Pad 3", "Argmax"},
    "this kind of TOPK_V2": {"TopK", "TopK 2"},
    "free sizes": {"Repeat", "RepeatVector", "CropImages"},
    "tensors of more than 4 axes": {"GroupNormalization", "Reshape 2", "ExpandDims", "GetItem 2"},
}
# With a free batch size, the interpreter finds one of their shapes only as it runs.
NEED_A_BATCH_SIZE = {"TakeAlongAxis", "TopK 2"}
ALONE = NEED_A_BATCH_SIZE.union(*LACKING.values())
TAKEN = [example for example in EXAMPLES if example.label not in REFUSED["litert"]]
VOLUMES = [example for example in TAKEN if len(example.shape) > 3]
JOINED = [example for example in TAKEN if example not in VOLUMES and example.label not in ALONE]


@pytest.fixture(scope="module")
def worker():
    if not accelerator.is_installed():
        stop = pytest.fail if os.environ.get("QAT_TEST_REQUIRE_VULKAN") else pytest.skip
        stop("No Vulkan driver. scripts/test --prepare installs one, with micromamba.")
    with accelerator.start_worker() as started:
        yield started


def exported(model, folder, x, scheme="w8a8", **options):
    qmodel = qat.quantize(model, scheme, target="litert", calibration_data=x)
    return qat.export(qmodel, folder / "file", format="litert", **options)


def differences(worker, report, x, batch_size=1, float32=True):
    """Of each output, between the accelerator and the CPU. The report must tell whether it took every op."""
    batches = [array[:4].reshape(-1, batch_size, *array.shape[1:]) for array in keras.tree.flatten(x)]
    outcome = accelerator.run(worker, report.path.read_bytes(), batches, float32=float32)
    assert ("has every op" in report.details[gpu.KEY]) == (outcome.left_on_cpu == 0), outcome.lacks
    return [error([theirs * 1.0], [ours * 1.0]) for theirs, ours in zip(outcome.on_cpu, outcome.on_gpu, strict=True)]


def judged(worker, examples, folder, scheme="w8a8", batch_size=None, is_checked=False):
    """Gives the report's line on the accelerator."""
    examples = list(filter(runs_in_float, examples))
    model = model_of(examples)
    x = inputs_for(model, 4)
    report = exported(model, folder, x, scheme, batch_size=batch_size, validation_data=x if is_checked else None)
    found = zip(examples, differences(worker, report, x, batch_size or 1), strict=True)
    assert {example.label: difference for example, difference in found if not difference < TIES} == {}
    return report.details[gpu.KEY]


@pytest.mark.parametrize("start", range(0, len(JOINED), PER_FILE))
def test_every_example_that_it_takes_whole(start, worker, tmp_path):
    assert "has every op" in judged(worker, JOINED[start : start + PER_FILE], tmp_path)


@pytest.mark.parametrize("example", [x for x in TAKEN if x.label in ALONE], ids=lambda example: example.label)
def test_every_other_example(example, worker, tmp_path):
    said = judged(worker, [example], tmp_path, batch_size=1 if example.label in NEED_A_BATCH_SIZE else None)
    assert all(what in said for what, labels in LACKING.items() if example.label in labels)


@pytest.mark.parametrize("call", [layers.Activation("mish"), layers.Conv1D(3, 1, 2)])
def test_it_gets_the_all_integer_form_wrong(call, worker, tmp_path):
    """So the other tests can fail. Once it gets one of these right, a phone's file needs no way round that."""
    model = between_kernels((5, 7), call)
    x = inputs_for(model, 4)
    outcome = accelerator.run(worker, exported(model, tmp_path, x, device="npu").path.read_bytes(), [x[:, None]])
    assert error(outcome.on_cpu, outcome.on_gpu) > 4 * TIES


def test_volumes(worker, tmp_path):
    assert "more than 4 axes" in judged(worker, VOLUMES, tmp_path)


def test_one_example_of_each_op_in_batches(worker, tmp_path):
    judged(worker, [example for example in one_of_each_op() if example in JOINED], tmp_path, batch_size=2)


def test_one_example_of_each_op_at_16_bits(worker, tmp_path):
    examples = [example for example in one_of_each_op() if example in JOINED]
    assert "kernels with 16-bit activations" in judged(worker, examples, tmp_path, "w8a16", is_checked=True)


def on_padded_tokens():
    ids = keras.Input((9,), dtype="int32")
    x = layers.Embedding(20, 8, keras.initializers.RandomNormal(stddev=1), mask_zero=True)(ids)
    x = layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x)
    tokens = np.random.default_rng(0).integers(1, 20, (8, 9), "int32")
    tokens[::2, 5:] = 0
    return randomize(keras.Model(ids, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))), tokens, {}


def encoder_of(length):
    model = encoder(32, length=length)
    return model, inputs_for(model, 8), {}


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda: encoder_of(16), []),
        (lambda: encoder_of(40), []),
        (lambda: (language_model(32), token_ids(8, 12), {"input_shape": (12,)}), ["GATHER"]),
        (on_padded_tokens, ["GATHER"]),
    ],
    ids=["few keys", "many keys", "causal", "padded"],
)
def test_it_takes_a_transformer_but_for_its_embedding(build, left, worker, tmp_path):
    model, x, options = build()
    report = exported(model, tmp_path, x, validation_data=x, **options)
    assert "match" in report.details["Layer by layer"]
    outcome = accelerator.run(worker, report.path.read_bytes(), [x[:1, None]])
    assert [reason.split(":")[0] for reason in outcome.lacks] == left
    assert outcome.left_on_cpu <= 2 * len(left)
    assert max(differences(worker, report, x)) < TIES
    # A phone computes in float16 unless it is told otherwise.
    assert max(differences(worker, report, x, float32=False)) < 2 * TIES


def between_kernels(shape, *calls):
    x = keras.Input(shape)
    y = layers.Dense(shape[-1])(x)
    return randomize(keras.Model(x, [layers.Dense(2)(call(y)) for call in calls]))


def slopes(**options):
    return layers.PReLU(keras.initializers.RandomUniform(0, 1), **options)


def test_uses_that_it_would_get_wrong_or_leave(worker, tmp_path):
    model = between_kernels(
        (5, 7),
        layers.Conv1D(3, 3, padding="causal"),
        lambda x: ops.pad(x[:, 0], [(0, 0), (1, 2)]),
        lambda x: ops.flip(x, -1),
        lambda x: ops.split(x, [2], -1)[0],
        slopes(),
        slopes(shared_axes=[1]),
        layers.Conv1DTranspose(3, 3, 2, "same", activation="relu"),
        layers.Conv1DTranspose(3, 5, 3, "same"),
        layers.Conv1D(3, 1, 2),
        layers.DepthwiseConv1D(1, 2, depth_multiplier=2),
        layers.Conv1D(14, 1, 2, groups=7),
    )
    x = inputs_for(model, 4)
    for batch_size in None, 2:
        report = exported(model, tmp_path, x, batch_size=batch_size, validation_data=x)
        assert "has every op" in report.details[gpu.KEY]
        assert max(differences(worker, report, x, batch_size or 1)) < TIES


def test_float_ops_that_it_would_get_wrong(worker, tmp_path):
    x = keras.Input((5, 7), batch_size=2)
    y = layers.Dense(7)(x)
    by_example = np.arange(14, dtype="float32").reshape(2, 1, 7)
    calls = [lambda y: tf.maximum(y, by_example / 9), lambda y: tf.cumsum(y, 1, exclusive=True, reverse=True)]
    for call in calls:
        model = keras.Model(x, layers.Lambda(call)(y))
        data = inputs_for(model, 2)
        report = exported(model, tmp_path, data, batch_size=2, validation_data=data)
        assert max(differences(worker, report, data, 2)) < TIES


@pytest.mark.parametrize("function", ["mish", "sigmoid"])
def test_a_function_of_16_bits_in_float16(function, worker, tmp_path):
    model = between_kernels((5, 7), layers.Activation(function))
    x = inputs_for(model, 4)
    report = exported(model, tmp_path, x, "w8a16", validation_data=x)
    assert max(differences(worker, report, x, float32=False)) < 0.01


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("size", "is_told"), [(1, False), (1e6, True)])
def test_values_beyond_float16_are_told(size, is_told, tmp_path):
    model = between_kernels((5, 7), layers.ReLU())
    report = exported(model, tmp_path, inputs_for(model, 4) * size)
    assert ("precision to float32" in report.details[gpu.KEY]) == is_told


@pytest.mark.parametrize(("scheme", "lacks"), [("w4a4", "int8_weights=True"), ("w8a8", "loops")])
def test_packed_convolutions_and_loops_are_told(scheme, lacks, worker, tmp_path):
    stack = [layers.Conv1D(6, 3), layers.Conv1D(6, 3), layers.GRU(5) if lacks == "loops" else layers.Flatten()]
    model = randomize(keras.Sequential([keras.Input((9, 4)), *stack, layers.Dense(3)]))
    x = inputs_for(model, 8)
    report = exported(model, tmp_path, x, scheme)
    assert lacks in report.details[gpu.KEY]
    assert max(differences(worker, report, x)) < TIES


@pytest.mark.parametrize("scheme", ["w8", "w4-block"])
def test_weights_alone(scheme, worker, tmp_path):
    report = exported(language_model(32), tmp_path, token_ids(8), scheme)
    assert max(differences(worker, report, token_ids(4, 11))) < TIES


def test_an_image_of_another_size(worker, tmp_path):
    x = keras.Input((None, None, 3))
    skip = layers.Conv2D(8, 3, padding="same", activation="relu")(x)
    grown = layers.Conv2DTranspose(8, 3, 2, "same", activation="relu")(layers.MaxPool2D()(skip))
    model = randomize(keras.Model(x, layers.Conv2D(2, 1)(layers.Concatenate()([grown, skip]))))
    images = np.random.default_rng(0).normal(size=(4, 24, 40, 3)).astype("float32")
    report = exported(model, tmp_path, images[:, :16, :16])
    assert "has every op" in report.details[gpu.KEY]
    assert max(differences(worker, report, images)) < TIES
