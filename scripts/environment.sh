# Sourced by run and test. Keep to bash 3.2, which is what macOS ships.

fail() {
    echo "error: $*" >&2
    exit 1
}

find_python() {
    local check='import sys; sys.exit(sys.version_info < (3, 11))'
    if [ "$(uname -s)" = Darwin ]; then
        # MLX has no build for Intel, so a Python under Rosetta will not do.
        check='import platform, sys; sys.exit(sys.version_info < (3, 11) or platform.machine() != "arm64")'
    fi
    for candidate in "${PYTHON:-python3}" python3.13 python3.12 python3.11 python3.14; do
        if "$candidate" -c "$check" 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    fail "mlxserve needs Python 3.11 or newer (on a Mac, for Apple silicon). Install it, or set PYTHON to its path."
}

# Only the few modules that are really imported get compiled, on first use, which saves minutes.
unset PYTHONDONTWRITEBYTECODE
pip_install() {
    "$venv/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check "$@" >&2 </dev/null ||
        fail "pip could not install the packages; its message is above. Check the network and run this again."
}

# Installs exactly these packages. uv is several times as quick, but pip may be set up for a mirror that it lacks.
install_exactly() {
    if ! command -v uv >/dev/null || ! uv pip install --quiet --python "$venv/bin/python" --no-deps "$@" >&2 </dev/null; then
        pip_install --no-deps "$@"
    fi
}

# once NAME FINGERPRINT COMMAND...: runs COMMAND unless it has already succeeded for this fingerprint.
once() {
    local stamp="$venv/.$1" fingerprint="$2"
    shift 2
    if [ "$(cat "$stamp" 2>/dev/null)" != "$fingerprint" ]; then
        echo "Installing $(basename "$stamp" | tr -d .) into $venv" >&2
        "$@"
        echo "$fingerprint" >"$stamp"
    fi
}

# Leaves an up-to-date environment in $venv. Needs $root.
prepare_environment() {
    venv="$root/.venv"
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        local python
        python=$(find_python) || exit 1
        "$python" -m venv --clear "$venv" >&2 ||
            fail "could not make a virtual environment. On Debian or Ubuntu, install python3-venv."
    fi
    once dependencies "$(cksum <"$root/requirements.lock")" install_exactly -r "$root/requirements.lock"
    # The folder and the compiler count too: the install points at one, and builds the kernels with the other.
    local sources
    sources=$(find "$root/pyproject.toml" "$root/setup.py" "$root/cpu_kernels" -type f -exec cksum {} + | sort | cksum)
    once mlxserve "$sources $(command -v "${CXX:-c++}" || true)" pip_install --no-deps --editable "$root"
}
