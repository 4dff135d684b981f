import importlib
import inspect
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import qat_plugin as qat
from qat_plugin.cli import main as command_line
from qat_plugin.files.tfmot.original import import_tfmot
from tests import hub
from tests.images import write_folder
from tests.shapes import chain
from tests.support import crossentropy, learnable_task

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
SELF_CONTAINED = "README.md", "detector.md", "microcontroller.md", "kerashub.md", "language_model.md"
pytestmark = pytest.mark.allow_minor_warnings


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


def commands(text):
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("qat-plugin ")]


@pytest.fixture
def model(tmp_path, monkeypatch):
    """With the files that the manual takes a reader to have."""
    monkeypatch.chdir(tmp_path)
    stem = keras.layers.Conv2D(4, 1, name="stem"), keras.layers.BatchNormalization()
    stack = *stem, keras.layers.DepthwiseConv2D(3), keras.layers.Flatten()
    model = chain((3, 3, 3), *stack, keras.layers.Dense(4, name="logits"))
    model.save("model.keras")
    model.save("mobilenet.h5")
    write_folder(tmp_path / "photos", each=3, names=("a", "b", "c", "d"))
    return model


def write_tfmot_model(data):
    import tf_keras

    stack = [tf_keras.Input((3, 3, 3)), tf_keras.layers.Flatten(), tf_keras.layers.Dense(4)]
    theirs = import_tfmot().quantization.keras.quantize_model(tf_keras.Sequential(stack))
    theirs.compile("sgd", tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    theirs.fit(data, verbose=0)
    theirs.save("tfmot_model.h5")


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "extending.md"])
def test_python_samples_run(page, model, capsys):
    """Those of extending.md change the package's tables, so test_extending.py runs them in another process."""
    data = tf.data.Dataset.from_tensor_slices(learnable_task(8, size=3)).batch(8)
    if page == "tfmot.md":
        write_tfmot_model(data)
    if page in ("transformers.md", "language_model.md", "kerashub.md"):
        hub.keras_hub()
    if page == "language_model.md":
        pytest.importorskip("onnxruntime_genai")
    qmodel = qat.quantize(model, calibration_data=data)
    qmodel.compile("sgd", crossentropy())
    names = {"keras": keras, "qat": qat, "model": model, "qmodel": qmodel, "train": data, "val": data}
    names |= {"loss": crossentropy(), "optimizer": keras.optimizers.SGD()}
    if page in SELF_CONTAINED:
        names = {}
    for sample in blocks(page, "python"):
        if 'format="tftrt"' in sample and not tf.__version__.startswith("2.17"):
            with pytest.raises(qat.QATError, match=r"2\.17"):
                exec(sample, names)
        else:
            exec(sample, names)
    if page == "language_model.md":
        assert capsys.readouterr().out.endswith(*blocks(page, "text"))


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize("page", ["tensorrt.md", "command_line.md", "report.md"])
def test_shell_samples_run(page, model):
    for settings in blocks(page, "json"):
        Path("settings.json").write_text(settings)
    # A name's weights would be downloaded, so those lines are only parsed, below.
    lines = [line for line in commands("".join(blocks(page, "sh"))) if "MobileNetV2" not in line]
    assert [command_line.main(line) for line in lines] == [0] * max(len(lines), 1)


def test_every_command_in_the_manual_and_the_help_parses():
    modules = [importlib.import_module(f"qat_plugin.cli.arguments.{name}") for name in command_line.COMMANDS]
    texts = [text for page in PAGES for text in blocks(page, "sh")] + [module.EXAMPLES for module in modules]
    parsed = [command_line.parser().parse_args(line) for line in commands("\n".join(texts))]
    assert {options.command for options in parsed} == set(command_line.COMMANDS)


def test_the_reference_has_every_public_name_as_it_is_called():
    rows = dict(re.findall(r"^\| `([\w.]+)(.*?)` \|", PAGES["api.md"].read_text(encoding="utf-8"), re.MULTILINE))
    public = {name: getattr(qat, name) for name in qat.__all__}
    for name in [name for name, value in public.items() if inspect.ismodule(value)]:
        module = public.pop(name)
        public |= {f"{name}.{inner}": getattr(module, inner) for inner in module.__all__}
    assert rows.keys() == public.keys()
    for name in rows.keys() - {"QATError", "QATWarning", "LossScaleOptimizer"}:
        real = inspect.signature(public[name]).parameters.values()
        stated = inspect.signature(eval(f"lambda {rows[name][1:-1]}: 0")).parameters.values()
        assert [(p.name, p.kind, p.default) for p in stated] == [(p.name, p.kind, p.default) for p in real]


def test_links_between_pages_hold():
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.once
def test_the_manual_builds_into_a_site_that_can_be_searched(tmp_path):
    assert len(PAGES) == 1 + len(list(ROOT.glob("docs/**/*.md"))), "Two pages have one name."
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    entries = json.loads((tmp_path / "search/search_index.json").read_text(encoding="utf-8"))["docs"]
    assert any(entry["location"].startswith("concepts") and "Zero point" in entry["text"] for entry in entries)
