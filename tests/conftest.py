import contextlib
import gc
import itertools
import os
from collections import Counter
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import hypothesis
import keras
import platformdirs
import pytest
from tensorflow.python import pywrap_tfe

FOLDER = Path(__file__).parent
# These take long although they have few tests.
LONG_FILES = {
    "test_notebooks.py",
    "test_recipes.py",
    "test_installed.py",
    "test_extending.py",
    "cli/test_train.py",
    "cli/test_confirm.py",
    "exporting/test_tensorrt.py",
    "exporting/tftrt/test_building.py",
    "exporting/tftrt/test_cross.py",
    "exporting/tftrt/test_graph_format.py",
    "training/test_distribution.py",
}
TESTS = itertools.count()
keras.config.disable_interactive_logging()
CHILDREN = str(FOLDER / "children")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), CHILDREN]))
# Tracing makes millions of objects, which the collector would otherwise go over again and again.
gc.set_threshold(100_000, 50, 50)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


# By the start of their text. Small random models give these in passing; any other warning of ours fails its test.
OUR_USUAL_WARNINGS = [
    "Weights stay in float",
    "Every quantized layer is a first or a last one",
    "These layers run in float",
    "The model scores .*, and guessing",
]
# These say that a model is ruined or cannot ship. A test that expects one has to name it.
GRAVE_WARNINGS = "Quantization damages the model|export will refuse this model|A trial of export"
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
    # xdist would otherwise undo `put_long_files_first`.
    config.option.loadscopereorder = False
    config.addinivalue_line("markers", "allow_minor_warnings: ignores our warnings, but for damage and refusals")
    config.addinivalue_line("filterwarnings", "error::qat_plugin.QATWarning")
    for start in *OUR_USUAL_WARNINGS, *WARNINGS_OF_OTHERS:
        config.addinivalue_line("filterwarnings", f"ignore:{start}")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    mark_later_cases_as_slow(items)
    for item in items:
        if item.get_closest_marker("allow_minor_warnings"):
            item.add_marker(pytest.mark.filterwarnings(f"ignore:(?!{GRAVE_WARNINGS}):qat_plugin.QATWarning"))
    # This is where the marks select the tests.
    yield
    if hasattr(config, "workerinput"):
        put_long_files_first(items)


def put_long_files_first(items):
    """Each worker takes a whole file at a time. If a long one came last, the other worker would be idle."""
    counts = Counter(item.path for item in items)
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))

    def order(item):
        is_long = item.path.relative_to(FOLDER).as_posix() in LONG_FILES
        return not is_long, -slow[item.path], -counts[item.path], item.path

    items.sort(key=order)


def mark_later_cases_as_slow(items):
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("slow_after"):
            seen[item.function] += 1
            if seen[item.function] > mark.args[0]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def seeded_for_module_fixtures():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def worker_pool():
    from tests.lent_workers import Pool

    with contextlib.closing(Pool()) as made:
        yield made


@pytest.fixture
def without_mending(monkeypatch):
    """For a test of the plan or the files, whose model calibration would change. It does not look for damage either."""
    for name in "mend", "find_damage":
        monkeypatch.setattr(f"qat_plugin.calibration.ranges.{name}", lambda *_, **__: None)


@pytest.fixture
def new_workers():
    """For a test that changes a worker's process, or watches it end."""


@pytest.fixture(autouse=True)
def lent_workers(worker_pool, request):
    with pytest.MonkeyPatch.context() as patch:
        if "new_workers" not in request.fixturenames:
            worker_pool.lend_through(patch)
        yield


@pytest.fixture
def machine(monkeypatch, new_workers):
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
    with pytest.MonkeyPatch.context() as patch:
        # Seeding drops all of TensorFlow's eager kernels, for the sake of `tf.random`. Once a module is enough.
        patch.setattr(pywrap_tfe, "TFE_ContextClearCaches", lambda _: None)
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
