# Sourced by the other scripts. Moves to the checkout's root and defines:
#   environment FOLDER PIP_ARGUMENT...   makes or updates a virtual environment there
#   what the tests need installed, and which of them are the quick tier
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PYTHON=${PYTHON:-python3}
# Packages are compiled on their first import, which must be kept.
unset PYTHONDONTWRITEBYTECODE

# KerasHub needs Python 3.11, and its tokenizers break on version 1 of theirs. Benchmarks read Hugging Face's files.
TEST_EXTRAS=test,lint,micro,ethos,genai,openvino,stablehlo
TEST_PACKAGES=(jax 'keras-hub; python_version >= "3.11"' "tokenizers<1" safetensors)
QUICK_TESTS=(
    -m "not slow" tests/{numerics,tracing,decompose,planning} tests/test_{architecture,tables}.py
    tests/quantizing/test_freezing.py tests/layers/test_wrappers.py
    tests/exporting/test_onnx.py::test_the_trained_integers_feed_each_op_directly
)

environment() {
    local folder=$1
    shift
    local wanted
    wanted="$PWD $* $(cksum <setup.cfg)"
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing $* into $folder; the first time takes a few minutes."
        "$PYTHON" -m venv "$folder"
        "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --upgrade pip
        # Most of TensorFlow's files are never imported, so compiling them all would be wasted.
        "$folder/bin/python" -m pip install --quiet --no-compile "$@"
        echo "$wanted" >"$folder/installed"
    fi
}
