import os
import resource
import signal
import sys
import threading
import time

import pytest

import qat_plugin as qat
from qat_plugin.exporting.worker import Hosted, Worker, ending_workers

pytestmark = pytest.mark.once


def start():
    return Worker("The runtime", "Try another.", "qat_plugin.errors")


def is_gone(pid):
    """A process that ended but was not waited for still counts."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def test_a_death_is_an_error_with_cause_and_remedy_and_the_next_call_gets_a_new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start() as worker:
        numbers, pid = Hosted(list, [1]), worker.call(os.getpid)
        worker.call(list.append, numbers, 2)
        assert worker.call(sum, numbers) == 3
        assert worker.call(resource.getrlimit, resource.RLIMIT_CORE) == (0, 0)
        with pytest.raises(qat.QATError, match=r"(?s)runtime's process died of signal 6.*Try another.*last words"):
            worker.call(exec, "import os; os.write(1, b'last words'); os.abort()")
        assert is_gone(pid)
        assert worker.call(sum, numbers) == 1
        with pytest.raises(qat.QATError, match=r"runtime failed with ValueError: invalid literal.*Try another"):
            worker.call(str, Hosted(int, "x"))
    assert not list(tmp_path.iterdir())


def test_the_process_has_neither_keras_nor_the_modules_of_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [os.path.abspath(entry) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pickle.py").write_text("raise SystemExit(1)")
    with start() as worker:
        assert not {"keras", "tensorflow"} & worker.call(eval, "set(__import__('sys').modules)")


def test_no_process_outlives_ctrl_c_an_error_or_its_last_reference():
    worker = start()
    pid = worker.call(os.getpid)
    # A run that was started in the background ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        worker.call(time.sleep, 60)
    signal.signal(signal.SIGINT, before)
    assert is_gone(pid)

    pid = worker.call(os.getpid)
    del worker
    assert is_gone(pid)

    def fail():
        with ending_workers():
            worker = start()
            raise ValueError(worker.call(os.getpid))

    with pytest.raises(ValueError, match=r"\d") as caught:
        fail()
    assert is_gone(caught.value.args[0])
