import pytest

from qat_plugin.exporting.verify import agreement


@pytest.fixture
def without_float_file(monkeypatch):
    """Converting and timing the float model takes longer than the export of a tiny one."""
    monkeypatch.setattr(agreement, "_costs", lambda *_: {})
