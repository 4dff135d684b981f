"""The examples of docs/contributing/extending.md fail before their additions, and work after them.

They change the live tables, so they run in a process of their own. The last block of a section is its check.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.once]
ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "contributing" / "extending.md"
LAYER, OP, TARGET = "Add a Keras layer or operation", "Add an op", "Add a target"
FOR_ONNXRUNTIME = 'report = checked_export(residual, "other.onnx", target="onnxruntime", format="onnx", scheme="w7a8")'
# Runs the steps in one namespace. Of each that has a label, it records the refusal or the report.
RUNNER = """
import json
from pathlib import Path

from qat_plugin import QATError

names, outcomes = {"__name__": "__main__"}, {}
for label, block in json.loads(Path("steps.json").read_text()):
    try:
        exec(block, names)
    except QATError as error:
        if label is None:
            raise
        outcomes[label] = {"refusal": str(error)}
    else:
        if label is not None:
            report = names.pop("report")
            outcomes[label] = {"file": report.path.name, "floats": report.float_layers, **report.details}
Path("outcomes.json").write_text(json.dumps(outcomes))
"""


def steps():
    """The page's blocks in order, with each check also ahead of its section's additions."""
    for section in PAGE.read_text(encoding="utf-8").split("\n## "):
        title, blocks = section.partition("\n")[0], re.findall(r"```python\n(.*?)```", section, re.DOTALL)
        if title not in (LAYER, OP, TARGET):
            yield from ((None, block) for block in blocks)
            continue
        *additions, last_addition, check = blocks
        yield f"before: {title}", check
        yield from ((None, block) for block in additions)
        if title == TARGET:
            yield "without a format", check
        yield None, last_addition
        yield f"after: {title}", check
        if title == TARGET:
            yield "for onnxruntime", FOR_ONNXRUNTIME


def test_each_example_fails_before_its_addition_and_works_after(tmp_path):
    (tmp_path / "steps.json").write_text(json.dumps(list(steps())))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])}
    run = subprocess.run([sys.executable, "-c", RUNNER], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())

    assert "there is no int8 op for this Arcsinh" in outcomes[f"before: {LAYER}"]["refusal"]
    assert "there is no int8 op for this Cumsum" in outcomes[f"before: {OP}"]["refusal"]
    assert "Unknown target 'kernels_only'" in outcomes[f"before: {TARGET}"]["refusal"]
    assert 'format="onnx" cannot hold' in outcomes["without a format"]["refusal"]
    for title in LAYER, OP, TARGET:
        after = outcomes[f"after: {title}"]
        assert "refusal" not in after, after["refusal"]
        assert "match" in after["Layer by layer"]
        assert not after["floats"]
        assert (tmp_path / after["file"]).is_file()
    assert "QLinearAdd" in outcomes["for onnxruntime"]["Ops once optimized"]
    assert "QLinearAdd" not in outcomes[f"after: {TARGET}"]["Ops once optimized"]
