"""Each notebook in a real kernel, from a copy of its folder, so that only the installed package is in reach."""

import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
# What each one's text promises.
CLAIMS = {
    "quick_start": """
assert exported.accuracy > 0.8 and exported.top1_agreement > 0.99
assert len(set(after[:, channel])) < 16
""",
    "four_bits": """
assert errors["w8a8"] < errors["w4a8"] < errors["w4a4"]
assert output_error(models["w4a4, two rules"]) < errors["w4a4"]
assert output_error(models["w4a8, 10% more bytes"]) < errors["w4a8"]
assert scores["w4a4"] > scores["float"] - 0.05
assert output_error(qmodel) < errors["w2a2"] and scores["w2a2, trained"] > scores["w2a2"] + 0.05
""",
    "mixed_precision": """
assert log["skipped_steps"][0] == 5 > sum(log["skipped_steps"][-4:])
assert np.mean(exponents < -25) > np.mean(exponents + 15 < -25)
assert len(engine.integer_layers) == 4 and exported.accuracy > scores["float32"] - 0.02
""",
    "transformer": """
quantizers = [row.name for row in summary.rows if row.kind == "quantizer"]
assert quantizers and not [name for name in quantizers if "_add_" in name]
assert [(row.weight_bits, row.activation_bits) for row in summary.rows if row.weight_bits] == [(8, 8)] * 14
assert zeros[1] < 0.1 and zeros[300] > 0.95
assert sizes["w4-block"] < 0.8 * sizes["w8a8"] and sizes["w8a8"] < 0.35 * sizes["float"]
assert errors["w8a8"] < errors["w4-block"] < 0.05
assert scores["float"] > 0.7 and min(scores.values()) > scores["float"] - 0.02
assert exported.accuracy > scores["float"] - 0.02 and exported.top1_agreement > 0.98
""",
}


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_draws_and_keeps_its_word(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("children")))
    notebook = nbformat.read(shutil.copy(path, tmp_path), as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs before committing."
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in data for data in shown) >= 3
