import argparse
import contextlib
import dataclasses
import errno
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.cli.training import applications
from qat_plugin.cli.training.folder import RunFolder
from qat_plugin.cli.training.judging import Judge
from qat_plugin.cli.training.settings import RunSettings, settings_from
from qat_plugin.cli.training.start import fingerprint
from qat_plugin.exporting.litert.runtime import Runner
from tests.images import examples, write_folder, write_shards
from tests.shapes import chain
from tests.support import assert_same, wrappers

pytestmark = pytest.mark.allow_minor_warnings
COMMAND = "train float.keras photos --preprocessing unit --batch-size 4 --formats"


def classifier(outputs=3, activation="softmax", size=8):
    stack = [
        layers.Conv2D(4, 3, name="stem"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2D(4, 1, name="mid"),
    ]
    end = [layers.Dropout(0.3), layers.GlobalAveragePooling2D(), layers.Dense(outputs, activation)]
    return keras.Sequential([keras.Input((size, size, 3)), *stack, *end])


def run(command):
    return main(command.split())


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def stopped_run(arguments, step=0, sent=0, devices=1, **environment):
    command = [sys.executable, Path(__file__).with_name("stopped_run.py"), *map(str, (step, int(sent), devices))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *arguments], env=os.environ | environment, **pipes)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier().save("float.keras")
    write_folder(tmp_path / "photos/train", names=("blå", "green", "red"))
    write_folder(tmp_path / "photos/val", 2, 50, names=("blå", "green", "red"))


@pytest.mark.slow
@pytest.mark.once
def test_a_run_that_is_stopped_three_times_ends_as_an_unbroken_one(capsys):
    Path("rules.json").write_text(json.dumps({"rules": [{"pattern": "stem", "weight_bits": 6}], "steps_per_epoch": 3}))
    assert run(f"{COMMAND} onnx --scheme w4a4 --augment crop --distill --epochs 4 --seed 3 --settings rules.json") == 0
    whole, metrics = qat.load_model("qat-run/model.keras"), read("qat-run/metrics.json")
    assert [layer.qtype.bits for layer in wrappers(whole).values()] == [6, 4, 8]
    assert metrics["data"].items() >= {"classes": ["blå", "green", "red"], "training": 18, "validation": 6}.items()
    x, y = examples(2, 50)
    for stage, model in (("float", qat.load_model("float.keras")), (metrics["delivered"], whole)):
        loss = keras.losses.sparse_categorical_crossentropy(y, model.predict(x / 255))
        assert metrics[stage]["loss"] == pytest.approx(np.mean(loss), rel=1e-3)
    assert metrics["exports"]["onnx"]["accuracy"] == pytest.approx(metrics[metrics["delivered"]]["accuracy"])
    page = Path("qat-run/report.html").read_text(encoding="utf-8")
    stages = [metrics["float"], metrics["calibrated"], metrics["trained"], metrics["exports"]["onnx"]]
    assert re.findall("<strong>(.*?)<", page)[:4] == [f"{stage['accuracy']:.2%}" for stage in stages]
    assert "model.onnx" in page
    assert [path.name for path in Path("qat-run/checkpoints").iterdir()] == ["epoch-4.keras"]

    again = "train --settings qat-run/settings.json --output broken --no-report --formats"
    # Each run begins where the one before was saved: within an epoch, after its last step, and by the timer.
    stops = (5, signal.SIGINT, 130, 5), (9, signal.SIGTERM, 143, 9), (11, signal.SIGKILL, -signal.SIGKILL, 10)
    for step, sent, code, saved in stops:
        timer = ["--save-minutes=0"] * (sent == signal.SIGKILL)
        with stopped_run(again.split() + timer, step, sent) as process:
            errors = process.communicate(timeout=240)[1]
        assert process.returncode == code, errors
        assert (f"{saved} of 12 steps are saved" in errors) == (sent != signal.SIGKILL)
        record = read("broken/metrics.json")
        assert 3 * len(record["epochs"]) + record["under_way"]["steps"] == saved
    capsys.readouterr()
    assert run(again) == 0
    assert "Epoch 3/4" not in capsys.readouterr().out
    assert not Path("broken/report.html").exists()
    for ours, unbroken in zip(read("broken/metrics.json")["epochs"], metrics["epochs"], strict=True):
        assert ours == pytest.approx(unbroken, rel=1e-5)
    for file in "model.keras", "checkpoints/epoch-4.keras":
        assert_same(*(qat.load_model(f"{folder}/{file}").get_weights() for folder in ("qat-run", "broken")))

    settings = read("broken/settings.json")
    Path("broken/settings.json").write_text(json.dumps(settings | {"epochs": 5}))
    assert run("train --settings broken/settings.json --output broken") == 1
    assert "other settings: epochs was 4" in capsys.readouterr().err
    Path("photos/train/red/12.png").write_bytes(Path("photos/train/red/13.png").read_bytes())
    assert run(again) == 1
    assert "did not begin with this data" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.once
def test_two_workers_share_each_batch_and_stop_together_and_two_devices_may_go_on():
    command = (
        f"{COMMAND} saved_model --batch-size 5 --epochs 2 --distill --no-report --dtype-policy mixed_float16".split()
    )

    def on_two_workers(*stop):
        """Only the second gets the signal."""
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
        tasks = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
        with (
            stopped_run(command, TF_CONFIG=tasks[0]) as chief,
            stopped_run(command, *stop, TF_CONFIG=tasks[1]) as other,
        ):
            try:
                logs = [process.communicate(timeout=240) for process in (chief, other)]
            finally:
                chief.kill(), other.kill()
        assert [chief.returncode, other.returncode] == [143 * bool(stop)] * 2, [errors[-2000:] for _, errors in logs]
        return logs

    logs = on_two_workers(2, signal.SIGTERM)
    assert "2 of 6 steps are saved" in logs[0][1]
    assert [re.findall(r"reads (range.*)", out) for out, _ in logs] == [["range(0, 3)"], ["range(3, 5)"]]

    with stopped_run(command, 4, signal.SIGTERM, devices=2) as both:
        out, errors = both.communicate(timeout=240)
    assert both.returncode == 143, errors
    assert "Fine-tuning on 2 devices" in out
    on_two_workers()
    assert Path("qat-run/saved_model").is_dir()
    trained, metrics = qat.load_model("qat-run/checkpoints/epoch-2.keras"), read("qat-run/metrics.json")
    assert int(trained.optimizer.inner_optimizer.iterations) + sum(e["skipped_steps"] for e in metrics["epochs"]) == 6
    x, y = examples(2, 50)
    assert metrics["trained"]["loss"] == pytest.approx(trained.evaluate(x / 255, y)[0], rel=1e-3)
    assert metrics["trained"]["loss"] != metrics["calibrated"]["loss"]


@pytest.mark.slow
@pytest.mark.once
def test_a_limit_chooses_the_widths_and_training_that_does_harm_is_not_delivered(capsys):
    model, (x, y) = classifier(), examples()
    model.layers[1].momentum = 0.5
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    model.fit(x / 255, y, epochs=15, verbose=0)
    model.save("float.keras")
    flags = "--scheme w2a2 --max-drop 0.002 --metric loss --epochs 1 --learning-rate 3"
    assert run(f"{COMMAND} {flags}") == 0
    assert "so the files hold the calibrated model" in capsys.readouterr().out
    metrics, delivered = read("qat-run/metrics.json"), qat.load_model("qat-run/model.keras")
    x, y = examples(2, 50)
    loss = np.mean(keras.losses.sparse_categorical_crossentropy(y, delivered.predict(x / 255)))
    assert loss == pytest.approx(metrics["calibrated"]["loss"], rel=1e-4)
    assert loss <= metrics["float"]["loss"] + 0.002 < metrics["trained"]["loss"]
    assert "mid" in [qat.Rule(**rule).pattern for rule in metrics["tuning"]["rules"]]

    Path("s.json").write_text(json.dumps({"rules": [{"pattern": "*", "activation_bits": 2}]}))
    assert run(f"{COMMAND} --settings s.json --max-drop 0 --metric loss --epochs 0 --output other") == 1
    assert "worse than the float model's" in capsys.readouterr().err
    assert Path("other/model.keras").exists()


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("accuracy", 0.75), ("f1", (0.8 + 2 / 3) / 2), ("auc", 1.0), ("loss", np.log([0.9, 0.4, 0.7, 0.8]).mean())],
)
def test_each_metric_against_figures_worked_out_by_hand(name, expected, columns, logits):
    scores = np.array([[0.9, 0.1], [0.4, 0.6], [0.3, 0.7], [0.2, 0.8]], "float32")
    scores = (np.log(scores / scores[:, :1]) if logits else scores)[:, -columns:]
    model = keras.Sequential([keras.Input((columns,)), layers.Identity(activity_regularizer="l2")])
    judge = Judge(name, [(scores, np.array([0, 0, 1, 1]))], logits)
    assert judge.of_stage({"accuracy": judge(model), "loss": 9.0}, model) == pytest.approx(expected, rel=1e-4)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.once
def test_a_folder_takes_one_run_at_a_time_and_a_killed_run_frees_it(capsys):
    # The first run waits before it has any result, where a run with other settings could otherwise take over.
    program = (
        "import sys; from qat_plugin.cli import train; from qat_plugin.cli.main import main\n"
        "train._calibrated = lambda *_: (print('waiting', flush=True), sys.stdin.read()); main(sys.argv[1:])"
    )
    arguments = [sys.executable, "-c", program, *COMMAND.split()]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert "waiting\n" in first.stdout
        before = contents("qat-run")
        for flags in "", "--seed 1":
            assert run(f"{COMMAND} {flags}") == 1
            assert "Another run is going on in qat-run" in capsys.readouterr().err
        assert contents("qat-run") == before
        first.kill()
    assert run(f"{COMMAND} --epochs 0") == 0
    before = contents("qat-run")
    assert run(f"{COMMAND} --epochs 0 --scheme w4a4") == 1
    assert "other settings: scheme was 'w8a8'" in capsys.readouterr().err
    assert contents("qat-run") == before


def test_of_two_runs_that_find_the_folder_empty_the_second_is_refused():
    first, second, third = (RunFolder(Path("qat-run")) for _ in range(3))
    settings = RunSettings(model="float.keras", data="photos")
    first.begin(settings, {}, resuming=False)
    with pytest.raises(qat.QATError, match="Another run is going on"):
        second.begin(settings, {}, resuming=False)
    first.close()
    with contextlib.closing(third), pytest.raises(qat.QATError, match="Another run began"):
        third.begin(settings, {}, resuming=False)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_run_goes_on_with_a_warning_where_the_file_system_has_no_locks(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with contextlib.closing(RunFolder(Path("qat-run"))) as folder, pytest.warns(qat.QATWarning, match="be locked"):
        folder.begin(RunSettings(model="float.keras", data="photos"), {}, resuming=False)
    assert read("qat-run/metrics.json")["epochs"] == []


def test_a_folder_that_cannot_be_made_is_named():
    with pytest.raises(qat.QATError, match=r"Cannot write in float\.keras.run: .*--output"):
        RunFolder(Path("float.keras/run")).begin(RunSettings(model="float.keras", data="photos"), {}, resuming=False)


@pytest.mark.parametrize(("model", "kept"), [("float.keras", False), ("qat-run/float.keras", True)])
def test_a_run_that_gives_way_leaves_its_float_model_only_to_a_run_that_starts_from_it(model, kept):
    for given in {"model": "MobileNet", "weights": "imagenet"}, {"model": str(Path(model).resolve())}:
        with contextlib.closing(RunFolder(Path("qat-run"))) as folder:
            folder.begin(RunSettings(data="photos", **given), {}, resuming=False)
        if "weights" in given:
            folder.float_model.touch()
    assert folder.float_model.exists() == kept


@pytest.mark.once
def test_a_run_that_gives_way_takes_its_results_along_and_leaves_the_users_files():
    settings = RunSettings(model="float.keras", data="photos")
    qmodel = qat.quantize(chain((4,), layers.Dense(2)), calibration_data=np.ones((4, 4), "float32"))
    with contextlib.closing(RunFolder(Path("qat-run"))) as folder:
        folder.begin(settings, {}, resuming=False)
        folder.record_with(qmodel, calibrated={})
        qmodel.save(folder.calibrated_model)
        qat.export(qmodel, "qat-run/model.onnx", format="onnx")
        qat.export(qmodel, "qat-run/saved_model", format="saved_model")
        folder.report.write_text("<!DOCTYPE html><title>m: quantization report</title>")
        Path("qat-run/model.tflite").write_text("The user's own.")
        results = set(contents("qat-run"))
        folder.begin(settings, {}, resuming=True)
        assert set(contents("qat-run")) == results

    with contextlib.closing(RunFolder(Path("qat-run"))) as folder:
        other = dataclasses.replace(settings, seed=1)
        folder.begin(other, {}, folder.resumes(other))
    left = {path.name for path in Path("qat-run").rglob("*")}
    assert left == {".lock", "checkpoints", "metrics.json", "settings.json", "model.tflite"}


@pytest.mark.slow
@pytest.mark.once
def test_two_classes_on_one_logit_from_arrays_in_float16():
    model = classifier(1, None, size=None)
    x, y = examples(classes=2)
    model.compile(keras.optimizers.Adam(0.05), keras.losses.BinaryCrossentropy(from_logits=True))
    model.layers[1].momentum = 0.5
    model.fit(x / 64 - 2, y, epochs=15, verbose=0)
    model.save("float.keras")
    np.savez("d.npz", x=x, y=y)
    flags = "--mean 128 --std 64 --image-size 8 --epochs 1 --dtype-policy mixed_float16 --formats litert"
    flags += " --int8-io --export-batch-size 2"
    assert run(f"train float.keras d.npz {flags}") == 0
    metrics = read("qat-run/metrics.json")
    assert metrics["float"]["accuracy"] == metrics["trained"]["accuracy"] == 1
    assert metrics["epochs"][0]["loss_scale"] > 1
    assert read("qat-run/settings.json")["target"] == "litert"
    (given,) = Runner(Path("qat-run/model.tflite").read_bytes()).inputs
    assert (given["dtype"], list(given["shape_signature"])) == (np.int8, [2, 8, 8, 3])


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_a_damaged_model_is_exported_by_the_same_command_with_allow_damage(capsys):
    """A rule keeps 8 bits for a tensor whose first channel is huge, and unused."""
    stack = layers.Conv2D(4, 1, name="stem"), layers.Conv2D(3, 1, name="mid"), layers.GlobalAveragePooling2D()
    model = chain((8, 8, 3), *stack)
    model.get_layer("stem").bias.assign([1e4, 0, 0, 0])
    model.get_layer("mid").kernel.assign(model.get_layer("mid").kernel * np.float32([[0], [1], [1], [1]]))
    qat.quantize(model, rules=[qat.Rule("mid", activation_bits=8)]).save("float.keras")
    command = f"{COMMAND} onnx --epochs 0 --no-report"
    assert run(command) == 1
    assert "--allow-damage" in capsys.readouterr().err
    assert not Path("qat-run/model.onnx").exists()
    assert run(f"{command} --allow-damage") == 0
    assert "Damage" in read("qat-run/metrics.json")["exports"]["onnx"]["details"]


@pytest.mark.slow
@pytest.mark.once
def test_a_quantized_file_trains_on_and_a_failed_export_costs_nothing_else(capsys):
    plain = classifier()
    # ONNX lacks this function.
    model = keras.Model(plain.inputs[0], keras.ops.erfinv(keras.ops.tanh(plain.outputs[0]) / 2))
    with pytest.warns(qat.QATWarning, match="export will refuse this model. ONNX has no form"):
        qat.quantize(model, "w4a8").save("float.keras")
    assert run(f"{COMMAND} onnx saved_model --epochs 1") == 1
    assert "The onnx export failed" in capsys.readouterr().err
    exports = read("qat-run/metrics.json")["exports"]
    assert "error" in exports["onnx"]
    assert exports["saved_model"]["samples"] == 6
    assert {"model.keras", "report.html", "saved_model"} <= set(os.listdir("qat-run"))


@pytest.mark.slow
@pytest.mark.once
def test_a_name_with_a_new_head_on_records(monkeypatch, tmp_path):
    def Tiny(weights, input_shape, include_top=True, pooling=None):
        assert (weights, include_top, pooling) == ("imagenet", False, "avg")
        images = keras.Input(input_shape)
        return keras.Model(images, layers.GlobalAveragePooling2D()(layers.Conv2D(8, 3, activation="relu")(images)))

    monkeypatch.setitem(Tiny.__globals__, "preprocess_input", keras.applications.resnet.preprocess_input)
    monkeypatch.setattr(keras.applications, "Tiny", Tiny, raising=False)
    write_shards(tmp_path / "shards")
    assert run("train tiny shards --new-head --image-size 8 --epochs 0 --formats") == 0
    assert read("qat-run/settings.json")["preprocessing"] == "caffe"
    assert read("qat-run/metrics.json")["trained"]["accuracy"] == 1
    assert qat.load_model("qat-run/float.keras").output_shape == (None, 3)


@pytest.mark.parametrize(
    ("ending", "message"), [(lambda y: {"scores": y}, "in a dict"), (layers.Lambda(lambda y: y), "--allow-code")]
)
def test_a_model_that_it_does_not_take_is_told_how_to_go_on(ending, message, capsys):
    model = classifier()
    keras.Model(model.inputs[0], ending(model.outputs[0])).save("float.keras")
    assert run(COMMAND) == 1
    assert message in capsys.readouterr().err


def test_the_fingerprint_of_a_name_follows_its_weights_files_content():
    def of(name, content):
        Path(name).write_bytes(content)
        return fingerprint(RunSettings(model="MobileNet", data="photos", weights=name))

    assert of("a.h5", b"1") == of("b.h5", b"1") != of("b.h5", b"2")


def test_every_application_has_a_known_preprocessing():
    names = [name for name in dir(keras.applications) if name[0].isupper()]
    found = {name: applications.own_preprocessing(applications.application_named(name.lower())) for name in names}
    expected = {"MobileNetV2": "tf", "ResNet50": "caffe", "DenseNet121": "torch", "MobileNetV3Small": "raw"}
    assert found.items() >= expected.items()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train float.keras photos", "Say how the model wants its pixels"),
        (f"{COMMAND} --mean 1", "not both"),
        ("train float.keras photos --mean 0.5 --std 0.25", "multiply yours by 255"),
        (f"{COMMAND} --output {'x' * 300}", "too long"),
        ("train flaot.keras photos", "flaot.keras: there is no such file"),
        ("train MobilNetV2 photos", "Did you mean 'MobileNetV2'"),
        ("train MobileNet photos --weights none --image-size 32", "1000 classes apart, .*has 3: .*--new-head"),
        ("train MobileNet photos --weights absent.h5", "absent.h5"),
        (f"{COMMAND} --max-drop 1", "For 1%, pass a hundredth"),
        (f"{COMMAND} --new-head", "for a keras.applications name"),
        (f"{COMMAND} --image-size 9", "cannot change"),
        ("train MobileNet photos --image-size 22400", "past the limit"),
        (f"{COMMAND} onnx --int8-io", "--int8-io is for the formats litert"),
        (f"{COMMAND} onnx litert", "No one target"),
        (f"{COMMAND} litert --target tensorrt", "Pass --target litert"),
        (f"{COMMAND} --output .", "holds float.keras"),
        (f"{COMMAND} --output float.keras", "is a file"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(command, message, capsys):
    assert run(command) == 1
    assert re.search(message, capsys.readouterr().err)
    assert sorted(os.listdir()) == ["float.keras", "photos"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("onnx --target onnxruntime --float16", "Leave out float16"),
        ("litert --device micro --export-batch-size 1 2 4", "has one batch size"),
    ],
)
def test_an_export_option_that_does_not_suit_the_model_is_refused_before_training(flags, message, capsys):
    assert run(f"{COMMAND} {flags}") == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert "Fine-tuning" not in printed.out + printed.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"epoch": 3}', "Unknown key 'epoch'. Did you mean 'epochs'?"),
        ('{"lr": 3}', "learning_rate"),
        ('{"batch-size": 3}', "Did you mean 'batch_size'?"),
        ('{"rules": [{"pattern": "a", "weigth_bits": 8}]}', "Did you mean 'weight_bits'?"),
        ('{"rules": [{"weight_bits": 8}]}', "pattern is a glob"),
        ('{"allow_code": true}', "Unknown key 'allow_code'"),
        ('{"epochs": 2.5}', "2.5 is not a whole number"),
        ('{"learning_rate": NaN}', "nan is not a number above 0"),
        ('{"distill": "false"}', "true or false"),
        ('{"formats": ["onx"]}', "Choose from saved_model"),
        ('{"seed": 1, "seed": 2}', "comes twice"),
        ('{"format_version": 2}', "Upgrade"),
        ('{"epochs": 3,}', "line 1 column 1"),
        ("[]", "one object"),
    ],
)
def test_a_mistake_in_a_settings_file_is_named(text, message, capsys):
    Path("s.json").write_text(text)
    assert run(f"{COMMAND} --settings s.json") == 1
    error = capsys.readouterr().err
    assert "s.json" in error
    assert message in error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_settings_file_names_paths_from_its_own_folder(encoding, tmp_path):
    (tmp_path / "é").mkdir()
    values = {"model": "../float.keras", "data": "../é", "formats": "onnx", "epochs": 1, "seed": 4}
    (tmp_path / "é/s.json").write_text(json.dumps(values, ensure_ascii=False), encoding=encoding)
    settings = settings_from(argparse.Namespace(settings=Path("é/s.json"), epochs=7))
    assert (settings.model, settings.data) == (str(tmp_path / "float.keras"), str(tmp_path / "é"))
    assert (settings.formats, settings.epochs, settings.seed) == (["onnx"], 7, 4)


@pytest.mark.parametrize("command", ["train", "train float.keras", f"{COMMAND} --epochs -1", "report float.keras"])
def test_wrong_arguments_exit_with_2(command):
    with pytest.raises(SystemExit, match="2"):
        run(command)


@pytest.mark.parametrize("is_sequential", [True, False])
def test_a_model_that_was_quantized_in_its_own_class_stays_so(is_sequential):
    model, x = classifier(), np.random.default_rng(0).uniform(size=(8, 8, 8, 3)).astype("float32")
    model = model if is_sequential else keras.Model(model.inputs[0], model.outputs[0])
    qat.quantize(model, calibration_data=x, keep_class=True).save("kept.keras")
    assert run("train kept.keras photos --preprocessing unit --epochs 1 --no-report --output run --formats") == 0
    trained = qat.load_model("run/model.keras")
    assert isinstance(trained, type(model))
    assert not trained.compiled
    assert len(wrappers(trained)) == sum(row.weight_bits == 8 for row in qat.summary(trained).rows) == 3


@pytest.mark.slow
@pytest.mark.once
def test_the_page_has_the_metric_that_the_run_chooses_by():
    assert run(f"{COMMAND} --epochs 0 --metric auc") == 0
    page = Path("qat-run/report.html").read_text(encoding="utf-8")
    assert re.findall(r"<span>(\w+)</span>", page) == ["Float", "Calibrated"]
    assert re.findall(r">auc ([\d.]+)<", page)[1:] == [f"{read('qat-run/metrics.json')['scores']['calibrated']:.4g}"]
