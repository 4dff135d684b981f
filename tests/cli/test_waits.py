import re
import subprocess
import sys
import threading

import pytest

from qat_plugin.cli.activity import doing, never_silent, stage

pytestmark = pytest.mark.once
LAUNCH = """
import atexit, sys, _qat_plugin_launcher
atexit.register(lambda: print({"tensorflow", "keras"} & set(sys.modules)))
sys.exit(_qat_plugin_launcher.main())
"""


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--help", 0),
        ("--version", 0),
        ("train --help", 0),
        ("train a b --scheme w9", 2),
        ("train", 2),
        ("export a b", 2),
    ],
)
def test_help_and_wrong_arguments_load_no_tensorflow(arguments, code):
    done = subprocess.run([sys.executable, "-c", LAUNCH, *arguments.split()], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (code, "set()")
    assert done.stderr.startswith("usage:") if code else not done.stderr


def test_a_silence_is_broken_on_a_line_of_its_own(capsys, monkeypatch):
    reminded, write = threading.Event(), sys.stderr.write
    monkeypatch.setattr(sys.stderr, "write", lambda text: (write(text), "Step 2" in text and reminded.set())[0])
    with never_silent(patience=0.05):
        stage("Training")
        print("1/9", end="")
        doing("Step 2", goes_on=True)
        assert reminded.wait(60)
    out, errors = capsys.readouterr()
    assert out == "\nTraining\n1/9"
    assert re.search(r"\n  Step 2 \(\d+ s\)\n", errors)
