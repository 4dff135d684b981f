import base64
import dataclasses
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import keras
import matplotlib
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.analysis.page.answers import export_answer
from qat_plugin.exporting.report import ExportReport
from tests.shapes import SHAPES, chain
from tests.support import (
    assert_same,
    calibrated,
    dense_net,
    error,
    inputs_for,
    outputs,
    randomize,
    reloaded,
    residual_net,
)

NAMES = "<script>alert(1)<", 'it\'s "$x^$" &amp; {{ 7*7 }}', "café 層[0]*\\"
NARROW = qat.Scheme(weight_bits=3, activation_bits=None)
MATCHING = ExportReport(
    path=Path("private/model.engine"),
    format="tensorrt",
    size_bytes=1000,
    integer_layers=["a"],
    float_layers={"<b>b": "skipped by a rule"},
    details={"Compared through": "its source"},
    not_checked=[],
    samples=16,
    relative_error=0.001,
)
NEVER_RUN = dataclasses.replace(MATCHING, not_checked=["The engine was not run."])


class Page(HTMLParser):
    """The tags, the whole text, and the text that directly follows each id."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.text, self.by_id = source, [], "", {}
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
        self.by_id.setdefault(self.tags[-1][1].get("id") if self.tags else None, data)

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def saved(report, folder):
    report.save(folder / "new" / "report.html")
    return Page((folder / "new" / "report.html").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def awkward():
    model = keras.Sequential([keras.Input((6,)), *(layers.Dense(8, name=name) for name in NAMES)], name="<i>net")
    qmodel, x = qat.quantize(model, NARROW), inputs_for(model)
    # Settings that would break the plots, were they heeded.
    with matplotlib.rc_context({"text.usetex": True}):
        before = dict(matplotlib.rcParams.copy())
        report = qat.report(qmodel, (batch for batch in (x[:9], x[9:])), float_model=model, exports=NEVER_RUN)
        assert dict(matplotlib.rcParams.copy()) == before
    return model, qmodel, x, report


def test_names_stay_text_and_the_page_needs_nothing_else(awkward, tmp_path):
    page = saved(awkward[-1], tmp_path)
    assert all(name in page.text for name in (*NAMES, "<i>net", "<b>b"))
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert len(page.values("id")) == len(set(page.values("id")))
    assert set(page.values("href")) <= {f"#{name}" for name in page.values("id")}
    assert len(page.values("src")) == 1 + len(NAMES)
    for source in page.values("src"):
        plot = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert plot.tag.endswith("svg")
    assert "private" not in page.source


def test_the_rules_can_be_pasted_and_lower_the_error(awkward, tmp_path):
    model, qmodel, x, report = awkward
    page, names = saved(report, tmp_path), {"qat": qat}
    exec(page.by_id["python"], names)
    assert names["rules"] == [qat.Rule(**rule) for rule in json.loads(page.by_id["json"])["rules"]] == report.rules
    assert page.by_id["python"] in repr(report)
    before = error(outputs(model, x), outputs(qmodel, x))
    assert f"{before:.1%} off. At the output, against the float model, on 16 examples" in repr(report)
    relieved = qat.quantize(model, NARROW, rules=report.rules)
    assert error(outputs(model, x), outputs(relieved, x)) < before / 5


def test_a_notebook_gets_the_same_page_in_a_frame(awkward, tmp_path):
    report = awkward[-1]
    [(tag, attributes)] = Page(report._repr_html_()).tags
    assert tag == "iframe"
    assert attributes["srcdoc"].replace('<base href="about:srcdoc">', "") == saved(report, tmp_path).source
    assert [name for name in dir(report) if not name.startswith("_")] == ["rules", "save"]
    with pytest.raises(qat.QATError, match="is a folder"):
        report.save(tmp_path)


def test_an_engine_that_never_ran_is_no_pass(awkward, tmp_path):
    page = saved(awkward[-1], tmp_path)
    assert page.text.count("Not checked: The engine was not run.") == 2
    assert not [name for name in page.values("class") if "good" in name]


@pytest.mark.parametrize(
    ("exports", "verdict"),
    [
        ([], "Not checked"),
        ([MATCHING], "Yes"),
        ([MATCHING, NEVER_RUN], "Partly checked"),
        ([dataclasses.replace(MATCHING, relative_error=None)], "Not checked"),
        ([dataclasses.replace(MATCHING, relative_error=0.2)], "Within rounding noise"),
    ],
)
def test_only_a_whole_check_is_a_pass(exports, verdict):
    answer = export_answer(exports)
    assert (answer.verdict, answer.tone == "good") == (verdict, verdict == "Yes")


@pytest.mark.once
def test_a_loaded_mixed_precision_model_with_a_dead_and_a_skipped_layer(tmp_path):
    model = randomize(residual_net())
    model.get_layer("depthwise").kernel.assign(np.zeros((3, 3, 8, 2)))
    with pytest.warns(qat.QATWarning):
        qmodel, x = calibrated(model, "w4a4", dtype_policy="mixed_float16", rules=[qat.Rule("stem", skip=True)])
    qmodel = reloaded(qmodel, tmp_path)
    before = qmodel.get_weights()
    text = " ".join(saved(qat.report(qmodel, x), tmp_path).text.split())
    for words in "own unrounded weights", "No export was checked", "stay in float: 1.", "skipped by a rule stem":
        assert words in text
    assert "nan" not in text
    assert_same(before, qmodel.get_weights())


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.allow_minor_warnings
@pytest.mark.parametrize(
    ("name", "scheme", "target"),
    [
        ("called_twice_on_different_ranges", "w4a4", "tensorrt"),
        ("dicts_in_and_out", "w4a4", "litert"),
        ("subclassed_blocks", "w4", "tensorrt"),
    ],
)
def test_every_kernel_and_quantizer_has_a_histogram(name, scheme, target, tmp_path):
    model = randomize(SHAPES[name][0]())
    qmodel, x = calibrated(model, scheme, target=target)
    report = qat.report(qmodel, x)
    described = " ".join(saved(report, tmp_path).values("alt"))
    assert all(f" of {row.name} " in described for row in qat.summary(qmodel).rows if row.grid)
    qat.quantize(model, scheme, rules=report.rules, target=target, calibration_data=x)


@pytest.mark.once
def test_mistakes():
    model = dense_net()
    qmodel, x = calibrated(model)
    overflowing = calibrated(chain((6,), layers.Dense(3), layers.Rescaling(1e38), layers.Rescaling(1e38)))[0]
    for arguments, options, message in [
        ((model, x), {}, "not quantized"),
        ((qat.freeze(qmodel), x), {}, "before freeze"),
        ((qat.quantize(model), x), {}, "no range yet"),
        ((qmodel, iter([])), {}, "is empty"),
        ((overflowing, x), {}, "NaN or infinity"),
        ((qmodel, x), {"float_model": qmodel}, "from before quantize"),
        ((qmodel, x), {"float_model": dense_net(5)}, "no layer like"),
        ((qmodel, x), {"exports": "model.onnx"}, "what export.. returns, but got 'model.onnx'"),
    ]:
        with pytest.raises(qat.QATError, match=message):
            qat.report(*arguments, **options)
