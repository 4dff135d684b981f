"""Building, loading and running an engine on machines that `fake_cuda` imitates, by `export` and by `build`."""

import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.exporting.tensorrt import building, precisions
from qat_plugin.exporting.verify.reference import Reference
from tests.exporting import fake_cuda
from tests.exporting.fake_cuda import NO_MEMORY, OLD_DRIVER, Machine
from tests.shapes import chain
from tests.support import calibrated, dense_net

pytestmark = pytest.mark.once
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model():
    return calibrated(dense_net())


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    source, reference = (tmp_path_factory.mktemp("files") / name for name in ("model.onnx", "reference.npz"))
    qat.export(model[0], source, format="onnx", validation_data=model[1][:14], save_reference=reference)
    return source, reference


@pytest.fixture
def build(files, tmp_path, capsys):
    """Returns the exit code, what was printed and checks that only a success leaves a file."""

    def run(*arguments, source=files[0]):
        code = main(["build", str(source), str(tmp_path / "model.engine"), *map(str, arguments)])
        assert [path.name for path in tmp_path.glob("*engine*")] + list(tmp_path.glob(".*")) == ["model.engine"] * (
            not code
        )
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("full", ["", "10.3.0"])
def test_export_runs_the_engine_in_batches_that_it_takes(full, model, machine, tmp_path):
    machine(Machine(full=full))
    options = {"validation_data": model[1][:14], "batch_size": (4, 5, 6)}
    report = qat.export(model[0], tmp_path / "engine", format="tensorrt", **options)
    assert (report.samples, report.integer_layers, report.not_checked) == (14, ["a", "b"], [])
    assert report.details["Precisions from"] == ("the engine inspector" if full else "the builder's log")
    assert report.details["Compared through"] == "the engine on the GPU"
    assert report.latency_ms > 0


def test_export_refuses_an_engine_with_wrong_outputs(model, machine, tmp_path):
    machine(Machine(offset=1))
    with pytest.raises(qat.QATError, match="disagrees with the model"):
        qat.export(model[0], tmp_path / "engine", format="tensorrt", validation_data=model[1])
    assert not list(tmp_path.iterdir())


def test_export_keeps_an_engine_that_does_not_load_and_checks_its_source(model, machine, tmp_path):
    machine(Machine(load_error=NO_MEMORY))
    with pytest.warns(qat.QATWarning, match="TF_FORCE_GPU_ALLOW_GROWTH"):
        report = qat.export(model[0], tmp_path / "engine", format="tensorrt", validation_data=model[1])
    assert report.size_bytes > 1000
    assert "out of memory" in report.not_checked[0]
    assert report.details["Compared through"].startswith("the engine's ONNX source")


def test_the_gpus_memory_is_freed_after_each_run(files, machine):
    machine(Machine())
    with building.start_worker() as worker:
        engine = building.Builder(worker, files[0].read_bytes(), None).build(allow_fallback=False)
        engine.run([np.ones((2, 6))])
        assert worker.call(fake_cuda.allocations) == 0


@pytest.mark.parametrize(
    ("imitated", "warning"),
    [
        (Machine((7, 5)), r"capability 7.5\)\. .*qat-plugin\[tensorrt-cu12\]"),
        (Machine((9, 0)), r"qat-plugin\[tensorrt-cu12\]"),
        (Machine((8, 7)), "JetPack's own TensorRT"),
        (Machine(load_error=NO_MEMORY), "TF_FORCE_GPU_ALLOW_GROWTH=true"),
        (Machine(load_error=OLD_DRIVER), r"driver's 12.4.*qat-plugin\[tensorrt-rtx-cu12\]"),
        (Machine(aborts_on_load=True), "died of signal 6"),
        (Machine(full="10.3.0", load_error=NO_MEMORY), "TensorRT did not tell: a, b"),
    ],
)
def test_an_engine_that_cannot_run_here_is_kept_with_the_reason(imitated, warning, machine, build, files):
    machine(imitated)
    with pytest.warns(qat.QATWarning) as caught:
        code, text = build("--reference", files[1])
    assert any(re.search(warning, str(found.message)) for found in caught)
    assert code == 0
    assert "Not checked: The engine's outputs and latency" in text
    assert "Output error" not in text


@pytest.mark.parametrize(
    ("imitated", "words"),
    [
        (Machine(init_status=100, full="10.3.0", has_rtx=False), "CUDA_VISIBLE_DEVICES"),
        (Machine(init_status=803, full="10.3.0", has_rtx=False), "reboot"),
        (Machine((8, 7), full="8.5.2.2"), "JetPack 6"),
        (Machine(full="8.6.1", has_rtx=False), "trtexec --int8"),
        (Machine(full="11.0.0", start_error=OLD_DRIVER), "qat-plugin[tensorrt-cu12]"),
        (Machine(full="11.0.0", start_error=NO_MEMORY), "TF_FORCE_GPU_ALLOW_GROWTH=true"),
        (Machine(has_rtx=False), "qat-plugin[tensorrt-rtx]"),
        (Machine(full="10.1.0", inspected_type="Channel major FP16 format"), "'a': 'the builder chose Half'"),
        (Machine(offset=1), "its output 'b' is"),
    ],
)
def test_a_failure_names_its_remedy_and_writes_nothing(imitated, words, machine, build, files):
    machine(imitated)
    code, text = build("--reference", files[1])
    assert (code, words in text) == (1, True), text


def test_layers_of_unknown_precision_are_not_counted_as_int8(machine, build):
    machine(Machine(full="10.3.0", inspected_type="N/A due to dynamic shapes"))
    with pytest.warns(qat.QATWarning, match="did not tell: a, b"):
        text = build()[1]
    assert "Layers in INT8: 0" in text
    assert "Layers of unknown precision: 2" in text


def test_tensorrt_8_gives_way_to_rtx_where_that_runs(machine, build):
    machine(Machine(full="8.6.1"))
    code, text = build()
    assert code == 0
    assert "Builder: tensorrt_rtx" in text
    assert "Not checked: The engine's outputs. Export with --save-reference" in text


def test_a_build_that_was_short_of_memory_says_so(machine, build):
    machine(Machine(full="10.3.0", build_warning="Device memory is insufficient to use tactic."))
    with pytest.warns(qat.QATWarning, match="could not try all of its kernels.*TF_FORCE_GPU_ALLOW_GROWTH"):
        assert build()[0] == 0


def test_build_compares_the_engine_with_the_reference(machine, build, files, model):
    machine(Machine(full="10.3.0"))
    code, text = build("--reference", files[1], "--batch-size", 4, 5, 6)
    assert code == 0
    for words in ("Layers in INT8: 2", "0.00% on 14 examples", "a batch of 5", "from: the engine inspector"):
        assert words in text
    np.testing.assert_allclose(Reference.read(files[1]).outputs["b"], model[0](model[1][:14]), atol=1e-6)


def test_build_reads_the_precisions_of_another_tools_file(build, files, tmp_path):
    other = onnx.load(files[0])
    for node in other.graph.node:
        node.name = precisions.TAG.sub("", node.name)
    onnx.save(other, tmp_path / "other.onnx")
    assert "Layers in INT8: 2" in build(source=tmp_path / "other.onnx")[1]


@pytest.mark.usefixtures("without_float_file")
@pytest.mark.allow_minor_warnings
def test_build_refuses_the_wrong_files(build, files, model, tmp_path):
    def exported(name, scheme="w8a8", target="tensorrt", **options):
        qmodel = qat.quantize(dense_net(), scheme, calibration_data=model[1], target=target)
        return qat.export(qmodel, tmp_path / name, format="onnx", **options).path

    (tmp_path / "cut.onnx").write_bytes(files[0].read_bytes()[:300])
    Reference({"x": np.ones((1, 5))}, {"b": np.ones((1, 3))}, 0.1).write(tmp_path / "other.npz")
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "damaged.npz").write_bytes((whole := files[1].read_bytes())[:70] + bytes(200) + whole[270:])
    assert "Traceback" not in build(source=tmp_path / "empty.onnx")[1]
    assert "not a file of reference outputs" in build("--reference", tmp_path / "damaged.npz")[1]
    assert "No such file" in build(source=tmp_path / "missing.onnx")[1]
    assert "cannot read this ONNX model" in build(source=tmp_path / "cut.onnx")[1]
    assert 'target="tensorrt"' in build(source=exported("cpu.onnx", target="onnxruntime"))[1]
    assert "nothing would run in INT8" in build(source=exported("weights.onnx", "w8"))[1]
    assert "fixed at 2" in build("--batch-size", 3, source=exported("fixed.onnx", batch_size=2))[1]
    assert "of another model" in build("--reference", tmp_path / "other.npz")[1]
    assert "not a file of reference outputs" in build("--reference", files[0])[1]
    assert "takes --reference" in build("--validation-data", files[1])[1]
    assert "Batch size: 2" in build(source=tmp_path / "fixed.onnx")[1]


def test_a_reference_needs_data_and_a_place_of_its_own(model, tmp_path):
    def refusal(name="model.onnx", format="onnx", **options):
        with pytest.raises(qat.QATError) as caught:
            qat.export(model[0], tmp_path / name, format=format, **options)
        return str(caught.value)

    assert "Pass that too" in refusal(save_reference=tmp_path / "r.npz")
    assert "second file" in refusal("r.npz", save_reference=tmp_path / "r.npz", validation_data=model[1])
    assert "applies to the formats onnx" in refusal(format="saved_model", save_reference=tmp_path / "r.npz")
    assert "NaN" in refusal(save_reference=tmp_path / "r.npz", validation_data=model[1] * np.nan)
    assert not list(tmp_path.iterdir())


def test_build_needs_only_numpy_tensorrt_and_the_cuda_bindings(files, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    python = tmp_path / "bare/bin/python"
    site = next(tmp_path.glob("bare/lib/*/site-packages"))
    installed = Path(sysconfig.get_path("purelib"))
    for pattern in ("numpy*", "tensorrt_rtx*", "cuda", "qat_plugin-*"):
        for path in installed.glob(pattern):
            (site / path.name).symlink_to(path)
    for name in ("qat_plugin", "_qat_plugin_launcher.py"):
        (site / name).symlink_to(ROOT / name)

    def command(*arguments):
        launcher = "import sys, _qat_plugin_launcher; sys.exit(_qat_plugin_launcher.main())"
        return subprocess.run([python, "-I", "-c", launcher, *arguments], capture_output=True, text=True, cwd=tmp_path)

    done = command("build", files[0], "model.engine", "--reference", files[1])
    assert done.returncode == 0, done.stderr
    assert "Layers in INT8: 2" in done.stdout
    assert (tmp_path / "model.engine").stat().st_size > 1000
    for arguments in (["summary", "model.keras"], ["build", ".", "--check"]):
        assert "Without TensorFlow, the only command is" in command(*arguments).stderr


def in_blocks(*rules):
    stack = (layers.Dense(width, name=name) for name, width in {"a": 96, "odd": 128, "even": 128, "z": 2}.items())
    return calibrated(chain((4,), *stack), "w4-block", rules=rules)[0]


@pytest.mark.usefixtures("without_float_file")
def test_full_tensorrt_gets_only_the_blocks_that_it_documents(build, machine, tmp_path_factory):
    machine(Machine(full="10.3.0", inspected_type="Int4"))
    report = qat.export(in_blocks(), tmp_path_factory.mktemp("blocks") / "model.onnx", format="onnx")
    nodes = onnx.load(report.path).graph.node
    assert [each.i for node in nodes for each in node.attribute if each.name == "block_size"] == [64]
    assert "For TensorRT-RTX only" not in report.details
    assert build(source=report.path)[0] == 0


@pytest.mark.usefixtures("without_float_file")
def test_blocks_of_32_reach_only_tensorrt_rtx(build, machine, tmp_path_factory):
    qmodel, folder = in_blocks(qat.Rule("odd", block_size=32)), tmp_path_factory.mktemp("blocks")
    message = "Full TensorRT takes INT4 blocks of 64 or 128 only, but 'odd' has 32. Quantize strip(qmodel)"
    report = qat.export(qmodel, folder / "model.onnx", format="onnx")
    assert message in report.details["For TensorRT-RTX only"]
    machine(Machine(full="10.3.0"))
    with pytest.raises(qat.QATError, match=re.escape(message)):
        qat.export(qmodel, folder / "engine", format="tensorrt", allow_fallback=True)
    code, printed = build("--allow-fallback", source=report.path)
    assert (code, message in printed) == (1, True)
    machine(Machine())
    code, printed = build(source=report.path)
    assert (code, "2 in Int4" in printed) == (0, True)
