import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import qat_plugin as qat
from tests.shapes import chain
from tests.support import crossentropy, learnable_task

ROOT = Path(__file__).parents[1]
WITH_SAMPLES = "guide", "models", "training", "four_bits", "targets", "export"


@pytest.mark.once
@pytest.mark.filterwarnings("ignore::qat_plugin.QATWarning")
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in WITH_SAMPLES)])
def test_code_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tf.data.Dataset.from_tensor_slices(learnable_task(8, size=3)).batch(8)
    stem = keras.layers.Conv2D(4, 1, name="stem"), keras.layers.BatchNormalization()
    stack = *stem, keras.layers.DepthwiseConv2D(3), keras.layers.Flatten()
    model = chain((3, 3, 3), *stack, keras.layers.Dense(4, name="logits"))
    qmodel = qat.quantize(model, calibration_data=data)
    qmodel.compile("sgd", crossentropy())
    names = {"keras": keras, "qat": qat, "model": model, "qmodel": qmodel, "train": data, "val": data}
    names |= {"loss": crossentropy(), "optimizer": keras.optimizers.SGD()}
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert samples
    for sample in samples:
        exec(sample, names)


def test_links_between_pages_hold():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
