import gc
import itertools
import os
from collections import Counter

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import hypothesis
import keras
import platformdirs
import pytest

TESTS = itertools.count()
keras.config.disable_interactive_logging()
# Tracing makes millions of objects, which the collector would otherwise go over again and again.
gc.set_threshold(100_000, 50, 50)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


# By the start of their text. Small random models give these in passing; any other warning of ours fails its test.
OUR_USUAL_WARNINGS = [
    "Weights stay in float",
    "On x86 CPUs without VNNI",
    "Every quantized layer is a first or a last one",
    "Quantization damages the model",
    "export will refuse this model",
    "These layers run in float",
    "The model scores .*, and guessing",
]
WARNINGS_OF_OTHERS = [
    "__array__ implementation doesn't accept a copy keyword",
    "distutils Version classes are deprecated",
    "non-integer arguments to randrange",
    r"\s*Warning. tf.lite.Interpreter is deprecated",
    "Editable installation",
    "Layer .* was passed an input with a mask",
    "Layer .* looks like it has unbuilt state",
    "Layer InputLayer does not have a `quantize` method",
    r"`build\(\)` was called on layer",
    r"`compile\(\)` was not called as part of model loading",
    "`shuffle=True` was passed, but will be ignored",
    "Skipping (variable loading for optimizer|nested container)",
    "Gradients do not exist for variables .*mask_token",
    "You are saving your model as an HDF5 file",
    "You are using a softmax over axis",
    "Your input ran out of data",
]


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::qat_plugin.QATWarning")
    for start in *OUR_USUAL_WARNINGS, *WARNINGS_OF_OTHERS:
        config.addinivalue_line("filterwarnings", f"ignore:{start}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("slow_after"):
            seen[item.function] += 1
            if seen[item.function] > mark.args[0]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def seeded_for_module_fixtures():
    keras.utils.set_random_seed(0)


@pytest.fixture
def machine(monkeypatch):
    """Call it with a `fake_cuda.Machine`, which TensorRT's workers then find themselves on."""
    from qat_plugin.exporting.tensorrt import building
    from tests.exporting import fake_cuda

    start = building.start_worker

    def imitate(imitated):
        def start_worker():
            worker = start()
            worker.call(fake_cuda.install, imitated)
            return worker

        monkeypatch.setattr(building, "start_worker", start_worker)

    return imitate


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    # TensorFlow keeps much of each test alive. Frozen, that is not scanned during the later ones.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test has its own, which is made on first use."""
    folder = tmp_path_factory.getbasetemp() / f"cache-{next(TESTS)}"
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: folder)
    return folder
