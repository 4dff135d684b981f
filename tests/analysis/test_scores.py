import dataclasses
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.analysis import scoring
from qat_plugin.analysis.page.scoreboard import scoreboard
from qat_plugin.analysis.scoring import Scores
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.verify.scores import Scorer
from qat_plugin.tracing.tracer import trace
from tests.shapes import chain
from tests.support import assert_same, crossentropy, dense_net, inputs_for, outputs

FILE = ExportReport(
    path=Path("private/m.onnx"),
    format="onnx",
    size_bytes=1,
    integer_layers=[],
    float_layers={},
    details={},
    not_checked=[],
    samples=50,
    relative_error=0.01,
)


class Within(keras.Metric):
    """It has an argument, and no config."""

    def __init__(self, margin):
        super().__init__(name="within")
        self.margin, self.mean = margin, keras.metrics.Mean()

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.mean.update_state(ops.cast(ops.abs(y_true - y_pred) < self.margin, "float32"))

    def result(self):
        return self.mean.result()


def scored(model, x, y):
    """In two batches of unlike size."""
    scorer = Scorer(trace(model), model)
    for part in slice(5), slice(5, None):
        scorer.add(outputs(model, x[part]), keras.tree.map_structure(lambda a, part=part: a[part], y))
    return scorer


@pytest.mark.parametrize(
    ("activation", "values", "labels", "expected"),
    [
        ("softmax", [[2, 1], [2, 1], [0, 1]], [0, 1, 1], {"accuracy": 2 / 3}),
        (None, [[2, 1], [2, 1], [0, 1]], [[1, 0], [0, 1], [0, 1]], {"accuracy": 2 / 3}),
        ("sigmoid", [[0.3], [-1], [-1]], [1, 0, 1], {"accuracy": 2 / 3}),
        (None, [[0.3], [-1], [-1]], [1, 0, 1], {"accuracy": 2 / 3}),
        ("sigmoid", [[1, 1], [-1, 1], [-1, -1]], [[1, 1], [0, 0], [0, 0]], {"accuracy": 5 / 6}),
        (None, [[0], [1], [2]], [0, 1, 5], {"mean_absolute_error": 1}),
        (None, [[0, 1], [1, 1], [2, 1]], [[0.5, 1], [1, 1], [3, 1]], {"mean_absolute_error": 0.25}),
        (None, [[0, 1], [1, 1], [2, 1]], [0.5, 7, 3], {}),
    ],
)
def test_the_labels_choose_the_score_of_an_uncompiled_model(activation, values, labels, expected):
    x, y = np.tile(np.float32(values), (3, 1)), np.concatenate([labels] * 3)
    model = chain(x.shape[1:], layers.Dense(x.shape[1], activation, kernel_initializer="identity"))
    assert scored(model, x, y).scores() == pytest.approx(expected)


def test_compiled_metrics_give_what_evaluate_does_and_stay_as_they_were():
    model = dense_net()
    x = inputs_for(model)
    y = x[:, :3]
    per_class = keras.metrics.R2Score(class_aggregation=None, name="each")
    model.compile("sgd", "huber", metrics=[Within(0.7), keras.metrics.R2Score(), per_class])
    unbuilt = scored(model, x, y).scores()
    model.compile("sgd", "huber", metrics=[Within(0.7), keras.metrics.R2Score()])
    expected = model.evaluate(x, y, verbose=0, return_dict=True)
    model.evaluate(x, -y, verbose=0)
    before = [np.array(variable) for variable in model.metrics_variables]
    for scores in unbuilt, scored(model, x, y).scores():
        assert list(scores) == ["within", "r2_score", "mean_absolute_error", "loss"]
        assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert_same(before, model.metrics_variables)


@pytest.mark.parametrize("is_keyed", [False, True])
def test_each_output_has_its_score(is_keyed):
    x = keras.Input((4,))
    ends = {"size": layers.Dense(1, name="size")(x), "kind": layers.Dense(3, "softmax", name="kind")(x)}
    model = keras.Model(x, ends if is_keyed else list(ends.values()))
    x = inputs_for(model)
    y = {"kind": np.arange(16) % 3, "size": x[:, :1]}
    plain = scored(model, x, y).scores()
    losses = {"size": "mse", "kind": "sparse_categorical_crossentropy"}
    model.compile("sgd", losses, metrics={"size": "mean_absolute_error", "kind": "accuracy"})
    expected = model.evaluate(x, y, verbose=0, return_dict=True)
    assert plain == pytest.approx({name: expected[name] for name in ("kind_accuracy", "size_mean_absolute_error")})
    assert scored(model, x, y).scores() == pytest.approx(plain | {"loss": expected["loss"]}, rel=1e-5)


def test_a_metric_may_give_several_figures():
    class Both(Within):
        def result(self):
            return {"near": self.mean.result(), "far": 1 - self.mean.result()}

    model = dense_net()
    model.compile("sgd", metrics=[Both(100)])
    x = inputs_for(model)
    assert scored(model, x, x[:, :3]).own_scores() == {"near": 1, "far": 0}


def test_a_metric_that_fails_is_named_and_costs_no_other_score():
    model = dense_net()
    model.compile("sgd", crossentropy(), metrics=[lambda y, scores: 1 / 0])
    scorer = scored(model, inputs_for(model), np.arange(16) % 3)
    assert list(scorer.scores()) == ["accuracy", "loss"]
    assert "ZeroDivisionError" in scorer.failures["metrics"]


@pytest.mark.parametrize("as_given", [tuple, lambda pair: ((x, y) for x, y in zip(*pair, strict=True))])
def test_errors_take_few_examples_and_scores_many(as_given):
    x, y = np.zeros((50, 8, 6), "float32"), np.zeros((50, 8))
    pair = (x.reshape(-1, 6), y.ravel()) if as_given is tuple else (x, y)
    few, many = scoring.read(as_given(pair), trace(dense_net()), 4)
    assert [sum(len(batch.labels) for batch in each) for each in (few, many)] == [32 if as_given is tuple else 8, 320]


@pytest.mark.once
@pytest.mark.allow_minor_warnings
def test_the_report_opens_with_each_stages_score(tmp_path):
    model = dense_net()
    x = inputs_for(model, 200)
    y = outputs(model, x)[0].argmax(-1)
    calibrated, qmodel = (qat.quantize(model, "w4a8", calibration_data=x) for _ in range(2))
    qmodel.compile(keras.optimizers.SGD(0.3), crossentropy(), metrics=["accuracy"])
    qmodel.fit(x, y, verbose=0)
    file = qat.export(qmodel, tmp_path / "m.onnx", format="onnx", validation_data=(x, y))
    assert (file.scores["accuracy"], file.model_scores["accuracy"]) == pytest.approx(
        (file.accuracy, file.model_accuracy)
    )
    report = qat.report(qmodel, (x, y), float_model=model, calibrated_model=calibrated, exports=file, max_samples=8)
    first, last = (np.mean(outputs(each, x)[0].argmax(-1) == y) for each in (calibrated, qmodel))
    assert first != last < 1
    assert repr(report).startswith(
        f"How does it score? Accuracy {last:.2%}, {100 - 100 * last:.2f} points below the float model. Float 100.00%, "
        f"Calibrated {first:.2%}, Trained {last:.2%}, m.onnx {file.accuracy:.2%}. On 200 examples."
    )
    report.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert re.findall("<strong>(.*?)<", page)[:3] == ["100.00%", f"{first:.2%}", f"{last:.2%}"]

    agreement = (
        f"Not scored, but it picks the float model's class for {first:.1%} of 200 examples. The data has no labels"
    )
    assert agreement in repr(qat.report(calibrated, x, float_model=model, max_samples=None))
    with pytest.raises(qat.QATError, match="calibrated_model has other inputs"):
        qat.report(qmodel, x, calibrated_model=qat.quantize(chain((2,), layers.Dense(3)), "w8"))


@pytest.mark.parametrize(
    ("in_file", "verdict", "last"),
    [
        ({"psnr": 29.0, "mean_absolute_error": 12345.6}, "Psnr 30.5, 0.5 below the float model", "29"),
        ({"mean_absolute_error": 12345.6}, "Mean absolute error 12,000, 1,000 above the float model", "12,346"),
        ({}, "Psnr 30.5, 0.5 below the float model", "not scored"),
    ],
)
def test_the_lead_is_the_models_own_score_if_the_files_have_it_too(in_file, verdict, last):
    figures = {"Float": (31.0, 11000.0), "Trained": (30.5, 12000.0)}
    by_stage = {stage: dict(zip(("psnr", "mean_absolute_error"), pair, strict=True)) for stage, pair in figures.items()}
    file = dataclasses.replace(FILE, scores=in_file, model_scores=in_file)
    board = scoreboard(Scores("Trained", by_stage, 5000, ("psnr",)), [file])
    assert (board.verdict, board.columns[-1].title, board.columns[-1].figure) == (verdict, "m.onnx", last)
