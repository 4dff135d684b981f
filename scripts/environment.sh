# Sourced by the other scripts. Moves to the checkout's root and defines:
#   environment FOLDER PIP_ARGUMENT...   makes or updates a virtual environment there
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PYTHON=${PYTHON:-python3}
# Packages are compiled on their first import, which must be kept.
unset PYTHONDONTWRITEBYTECODE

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
