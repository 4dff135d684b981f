"""Each device's file, in that device's own tool."""

import ctypes
import importlib.util
import re
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.exporting.devices import c_array
from qat_plugin.platforms import why_not_here
from tests.exporting import integer_models
from tests.exporting.tflite_files import types_at_the_ends, versions
from tests.shapes import chain
from tests.support import calibrated, dense_net, inputs_for, randomize

pytestmark = pytest.mark.once
U55 = "ethos-u55-128"
needs_micro, needs_ethos, needs_openvino = (
    pytest.mark.skipif(bool(reason), reason=str(reason)) for reason in map(why_not_here, ("micro", "ethos", "openvino"))
)


def for_litert(model=None, scheme="w8a8"):
    return calibrated(model, scheme, target="litert")


def number(report, key):
    return int(re.match(r"[\d,]+", report.details[key])[0].replace(",", ""))


def with_a_table():
    return chain((6,), layers.Dense(8), layers.Activation("mish", name="odd"), layers.Dense(2))


@needs_micro
def test_micro_runs_the_file_in_the_reported_arena(tmp_path):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    qmodel, x = for_litert()
    report = qat.export(qmodel, tmp_path / "m.tflite", device="micro", validation_data=x)
    content = report.path.read_bytes()
    assert report.details["Compared through"].startswith("LiteRT Micro")
    assert "match" in report.details["Layer by layer"]
    assert report.relative_error < 0.03
    assert types_at_the_ends(content) == ["INT8", "INT8"]
    assert report.details["Ops to register"].startswith(f"MicroMutableOpResolver<{len(versions(content))}> with AddAdd")
    assert "AddDepthwiseConv2D" in report.details["Ops to register"]
    Interpreter.from_bytes(content, arena_size=report.arena_bytes).invoke()
    floats = qat.export(qmodel, tmp_path / "f.tflite", device="micro", int8_io=False)
    assert types_at_the_ends(floats.path.read_bytes()) == ["FLOAT32", "FLOAT32"]


def normalized():
    return chain((5, 4), layers.Dense(8, "gelu"), layers.LayerNormalization(), layers.Dense(8, "exponential"))


def recurrent():
    return chain((5, 4), layers.LSTM(6, return_sequences=True), layers.GRU(5), layers.Dense(2))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("build", "scheme"),
    [
        (integer_models.convolutions, qat.Scheme(weight_bits=4)),
        (normalized, "w8a8"),
        (recurrent, "w8a8"),
        (dense_net, "w8a16"),
        *((build, "w8a8") for build in integer_models.MODELS[1:]),
    ],
)
@needs_micro
def test_micro_computes_the_models_integers(build, scheme, tmp_path):
    qmodel, x = for_litert(build(), scheme)
    report = qat.export(qmodel, tmp_path / "m.tflite", device="micro", validation_data=x)
    assert "match" in report.details["Layer by layer"]
    assert report.relative_error < 0.06


@needs_micro
def test_what_micro_lacks_is_told_by_layer_before_training(tmp_path):
    model = chain((6,), layers.Dense(4), layers.RepeatVector(3, name="again"), layers.Dense(2))
    with pytest.raises(qat.QATError, match="LiteRT Micro has no TILE, which 'again' needs"):
        qat.quantize(model, device="micro")
    qmodel, _ = for_litert(model)
    with pytest.raises(qat.QATError, match="no TILE, which 'again' needs"):
        qat.export(qmodel, tmp_path / "m.tflite", device="micro")
    assert not list(tmp_path.iterdir())


@needs_micro
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_what_no_converter_writes_is_refused_for_a_device():
    model = chain((4, 4, 4, 2), layers.Dense(4), layers.MaxPooling3D(name="cubes"), layers.Dense(2))
    with pytest.raises(qat.QATError, match="cubes"):
        qat.quantize(model, device="micro")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(("name", "symbol"), [("net.h", "net"), ("2 größe*.cc", "model_2_gr_e")])
@needs_micro
def test_a_c_array_compiles_and_holds_the_file(name, symbol, tmp_path):
    qmodel, _ = for_litert(dense_net())
    content = qat.export(qmodel, tmp_path / "m.tflite", device="micro").path.read_bytes()
    report = qat.export(qmodel, tmp_path / name, device="micro")
    assert report.details["C names"].startswith(f"{symbol}_data")
    (tmp_path / "use.cc").write_text(
        f'#include "{name}"\nextern "C" const unsigned char *data() {{ return {symbol}_data; }}\n'
        f'extern "C" unsigned size() {{ return {symbol}_size; }}\n',
        "utf-8",
    )
    strict = ["-Wall", "-Werror", "-pedantic"]
    subprocess.run(["c++", "-std=c++11", *strict, "-shared", "-fPIC", "use.cc", "-ouse.so"], cwd=tmp_path, check=True)
    (tmp_path / "use.c").write_text(f'#include "{name}"\n', "utf-8")
    subprocess.run(["cc", "-std=c11", *strict, "-c", "use.c"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "use.so"))
    library.data.restype = ctypes.c_void_p
    assert library.data() % 16 == 0
    assert ctypes.string_at(library.data(), library.size()) == content


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(("source", "user"), [("m.c", "use.cc"), ("m.cc", "use.c")])
def test_other_files_link_to_the_constants_of_a_source_file(source, user, tmp_path):
    (tmp_path / source).write_text(c_array.source_of(b"abc", tmp_path / source, 4096, []))
    (tmp_path / user).write_text(
        "extern const unsigned char m_data[];\nextern const unsigned int m_size, m_arena_size;\n"
        "int main(void) { return !(m_arena_size == 4096 && m_size == 3 && m_data[2] == 'c'); }\n"
    )
    subprocess.run(["cc", "-Wall", "-Werror", "-pedantic", source, user, "-ouse"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "use"], check=False).returncode == 0


@needs_ethos
def test_four_bit_weights_land_on_the_npu_and_shrink_its_flash(tmp_path):
    model = randomize(chain((8, 8, 32), layers.Conv2D(64, 3, activation="relu"), layers.Flatten(), layers.Dense(8)))
    eight, four = (
        qat.export(for_litert(model, qat.Scheme(weight_bits=bits))[0], tmp_path / "m.tflite", device=U55)
        for bits in (8, 4)
    )
    assert four.details["Ops on the NPU"].startswith("100.0%")
    assert number(four, "Flash") < 0.6 * number(eight, "Flash")
    assert (four.flash_bytes, four.arena_bytes) == (number(four, "Flash"), None)
    assert min(number(four, "Cycles"), number(four, "SRAM")) > 1000
    assert "Vela runs nothing" in four.not_checked[0]


@pytest.mark.filterwarnings("error::qat_plugin.QATWarning")
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("device", [U55, "ethos-u65-256", "ethos-u85-256"])
@needs_ethos
def test_the_functions_that_the_npu_has_land_on_it(device, tmp_path):
    x = inputs = keras.Input((4, 4, 3))
    for name in "gelu", "elu", "exponential", "hard_swish", "swish", "tanh", "leaky_relu":
        x = layers.Conv2D(4, 1, activation=name)(x)
    x = layers.Conv2DTranspose(2, 2, strides=2)(keras.ops.roll(abs(layers.Dense(4)(x)), 1, 2))
    qmodel, data = for_litert(keras.Model(inputs, layers.Dense(2, "softmax")(keras.ops.square(x))))
    report = qat.export(qmodel, tmp_path / "m.tflite", device=device, validation_data=data)
    assert report.details["Ops on the NPU"].startswith("100.0%")
    assert "match" in report.details["Layer by layer"]


@needs_ethos
def test_an_op_on_the_cpu_is_a_warning_that_names_the_layer_at_every_stage(tmp_path):
    model, told = with_a_table(), f"{U55} leaves to the CPU: 'odd' "
    x = inputs_for(model)
    with pytest.warns(qat.QATWarning, match=told):
        qmodel = qat.quantize(model, calibration_data=x, device=U55)
    callback = qat.callbacks.ExportModel(tmp_path / "m.tflite", device=U55)
    qmodel.compile("sgd", "mse")
    with pytest.warns(qat.QATWarning, match=told) as caught:
        qmodel.fit(x, np.zeros((len(x), 2)), callbacks=[callback], verbose=0)
    assert sum("leaves to the CPU" in str(each.message) for each in caught) == 2
    assert not callback.report.details["Ops on the NPU"].startswith("100")


@needs_ethos
def test_an_end_that_must_stay_in_float_does_so(tmp_path):
    model = chain((6,), layers.Dense(4), layers.Lambda(keras.ops.cumsum, arguments={"axis": 1}, name="last"))
    qmodel, x = for_litert(model)
    with pytest.warns(qat.QATWarning, match="leaves to the CPU.*'last'"):
        report = qat.export(qmodel, tmp_path / "m.tflite", device=U55, validation_data=x)
    assert types_at_the_ends(report.path.read_bytes()) == ["INT8", "FLOAT32"]


@needs_ethos
def test_a_file_that_kills_vela_is_an_error(tmp_path):
    from qat_plugin.exporting.devices import vela

    qmodel, _ = for_litert(scheme=qat.Scheme(weight_bits=4))
    packed = qat.export(qmodel, tmp_path / "m.tflite", format="litert", int8_io=True).path.read_bytes()
    with vela.start_worker() as worker, pytest.raises(qat.QATError, match=r"Vela .* It cannot compile the file"):
        vela.compile_for(worker, packed, U55)


@needs_ethos
@pytest.mark.slow
def test_a_failure_of_vela_names_the_layer(tmp_path):
    ids = keras.Input((5,), dtype="int32")
    x = layers.GRU(4, name="loop")(layers.Embedding(9, 4, mask_zero=True, name="words")(ids))
    qmodel, _ = for_litert(keras.Model(ids, layers.Dense(2)(x)))
    with pytest.raises(qat.QATError, match="Vela fails on the NOT_EQUAL of 'words'"):
        qat.export(qmodel, tmp_path / "m.tflite", device=U55)


@needs_openvino
@pytest.mark.filterwarnings("error:A trial")
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["onnxruntime", "litert", "tensorrt"])
def test_openvino_runs_every_kernel_in_int8_and_does_not_saturate(target, tmp_path, monkeypatch):
    # So it takes the kernels for CPUs without VNNI.
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    model = chain((8, 8, 16), *(layers.Conv2D(16, 3, activation="relu", groups=n) for n in (1, 2)), layers.Dense(4))
    # The largest integer values side by side, on inputs near the top of their range.
    for layer in model.layers[-3:-1]:
        layer.kernel.assign(np.random.default_rng(0).uniform(0.7, 1, layer.kernel.shape))
    x = np.abs(inputs_for(model)).clip(0, 1)
    device = "openvino" if target == "litert" else None
    qmodel = qat.quantize(model, "w8a8", calibration_data=x, target=target, device=device)
    name = "m.tflite" if target == "litert" else "m.onnx"
    report = qat.export(qmodel, tmp_path / name, device="openvino", validation_data=x)
    assert report.details["Kernels in int8"].startswith("3 of 3")
    assert report.details["Compared through"].startswith("OpenVINO")
    assert report.relative_error < 0.03
    assert min(report.latency_ms, report.float_latency_ms) > 0
    assert [path.name for path in tmp_path.iterdir()] == [name]


@needs_openvino
@pytest.mark.slow
def test_openvino_multiplies_no_two_tensors_of_bytes_unless_vnni_is_assumed(tmp_path, monkeypatch, without_float_file):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    attention = layers.MultiHeadAttention(1, 16, kernel_initializer=keras.initializers.RandomUniform(0.05, 0.07))
    model = keras.Model(tokens := keras.Input((8, 16)), attention(tokens, tokens))
    x = np.random.default_rng(0).uniform(0.6, 1, (8, 8, 16)).astype("float32")
    qmodel = qat.quantize(model, calibration_data=x)
    halved = qat.export(qmodel, tmp_path / "m.onnx", device="openvino", validation_data=x)
    assert halved.relative_error < 0.01
    whole = qat.export(qmodel, tmp_path / "whole.onnx", device="openvino", validation_data=x, assume_vnni=True)
    assert whole.size_bytes < halved.size_bytes - 4 * 16 * 16
    with pytest.raises(qat.QATError, match=r"would overflow in .*attention"):
        qat.export(qat.quantize(model, calibration_data=x, target="litert"), tmp_path / "m.tflite", device="openvino")


@needs_openvino
def test_ids_that_openvino_may_round_are_refused_before_training():
    model = chain((3,), layers.Embedding(300, 4), layers.Dense(2))
    with pytest.warns(qat.QATWarning, match='dtype="int32"') as caught:
        qat.quantize(model, device="openvino")
    assert caught.pop(qat.QATWarning).filename == (__file__ if sys.version_info >= (3, 12) else "qat_plugin")


@needs_openvino
def test_only_the_ids_of_a_large_table_need_an_integer_input():
    inputs = [keras.Input((3,), name=name) for name in ("few", "many")]
    rows = [layers.Embedding(count, 4)(x) for count, x in zip((10, 300), inputs, strict=True)]
    with pytest.warns(qat.QATWarning, match="the ids in many would"):
        qat.quantize(keras.Model(inputs, layers.Dense(2)(layers.Add()(rows))), device="openvino")


@needs_openvino
@pytest.mark.parametrize("target", ["onnxruntime", pytest.param("litert", marks=pytest.mark.slow)])
def test_a_kernel_that_openvino_runs_in_float_needs_allow_fallback(target, tmp_path):
    model = chain((6, 6, 4), layers.Conv2D(8, 3, name="narrow"), layers.Flatten(), layers.Dense(4, name="wide"))
    rules = [qat.Rule("wide", activation_bits=16)]
    qmodel, _ = calibrated(model, qat.Scheme(weight_bits=7), target=target, rules=rules)
    path = tmp_path / ("m.tflite" if target == "litert" else "m.onnx")
    with pytest.raises(qat.QATError, match=r"no int8 kernel for .*wide"):
        qat.export(qmodel, path, device="openvino")
    with pytest.warns(qat.QATWarning, match="run in float.*wide"):
        report = qat.export(qmodel, path, device="openvino", allow_fallback=True)
    assert "wide" not in report.integer_layers


@needs_openvino
@pytest.mark.slow
@pytest.mark.parametrize("build", integer_models.MODELS)
def test_openvino_takes_the_ops_of_our_onnx_files(build, tmp_path, without_float_file):
    qmodel, x = calibrated(build(), target="onnxruntime")
    report = qat.export(qmodel, tmp_path / "m.onnx", device="openvino", validation_data=x)
    assert report.relative_error < 0.05


@needs_micro
def test_wrong_requests_name_their_remedy(tmp_path):
    model, path = dense_net(), tmp_path / "m.tflite"
    qmodel, _ = for_litert(model)
    for message, call in {
        "Unknown device 'ethos'. Choose from micro, ethos-u55-32": lambda: qat.export(qmodel, path, device="ethos"),
        "needs a format or a device": lambda: qat.export(qmodel, path),
        "takes the format litert, not onnx": lambda: qat.export(qmodel, path, format="onnx", device="micro"),
        "one batch size": lambda: qat.export(qmodel, path, device="micro", batch_size=(1, 2, 4)),
        "Only the device micro gets a C array": lambda: qat.export(qmodel, tmp_path / "m.h", device=U55),
        'target="litert"': lambda: qat.export(calibrated(model)[0], path, device="micro"),
        "only weights": lambda: qat.export(qat.quantize(model, "w8", target="litert"), path, device="micro"),
        "ends in .tflite": lambda: qat.export(qmodel, tmp_path / "m.xml", device="openvino"),
        "Leave out target": lambda: qat.quantize(model, target="tensorrt", device=U55),
    }.items():
        with pytest.raises(qat.QATError, match=message):
            call()
    assert not list(tmp_path.iterdir())


def test_a_c_name_without_the_device_is_refused(tmp_path):
    with pytest.raises(qat.QATError, match='For a C array, pass device="micro"'):
        qat.export(for_litert(dense_net())[0], tmp_path / "m.h", format="litert")


@pytest.mark.parametrize(
    "device",
    [pytest.param("micro", marks=needs_micro), pytest.param("openvino", marks=[needs_openvino, pytest.mark.slow])],
)
def test_one_tensor_under_two_names(device, tmp_path):
    y = layers.Dense(2)(x := keras.Input((4,)))
    qmodel, data = for_litert(keras.Model(x, {"a": y, "b": y}))
    report = qat.export(qmodel, tmp_path / "m.tflite", device=device, validation_data=data)
    assert report.relative_error < 0.02
    assert device == "openvino" or report.details["a"] == report.details["b"]


@pytest.mark.slow
@needs_ethos
def test_train_moves_a_quantized_model_to_the_device_and_exports_for_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    qmodel, x = calibrated()
    qmodel.save("quantized.keras")
    np.savez("data.npz", x=np.tile(x, (3, 1, 1, 1)), y=np.arange(3 * len(x)) % 4)
    assert (
        main(["train", "quantized.keras", "data.npz", "--device", U55, "--epochs", "0", "--preprocessing", "raw"]) == 0
    )
    assert "Ops on the NPU" in capsys.readouterr().out
    assert types_at_the_ends((tmp_path / "qat-run/model.tflite").read_bytes()) == ["INT8", "INT8"]


def test_a_missing_tool_names_its_extra(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "ethosu" else find(name))
    with pytest.raises(qat.QATError, match=r"qat-plugin\[ethos\]"):
        qat.quantize(dense_net(), device=U55)


@needs_micro
def test_the_command_line_chooses_the_target_and_the_format(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (model := dense_net()).save("float.keras")
    np.savez("data.npz", x=inputs_for(model))
    assert main(["export", "float.keras", "m.h", "--device", "micro", "--calibration-data", "data.npz"]) == 0
    assert "AddFullyConnected" in capsys.readouterr().out
    assert "m_arena_size" in (tmp_path / "m.h").read_text()
