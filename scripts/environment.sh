# Sourced by run and test, after they set $root. Keep to bash 3.2 and BSD's tools, which are what macOS ships.

# Every package that we need has wheels for these, in the order in which we prefer them.
python_versions="3.13 3.12 3.11 3.14"
oldest_macos=14

fail() {
    echo "error: $*" >&2
    exit 1
}

is_mac=false
if [ "$(uname -s)" = Darwin ]; then
    is_mac=true
    # Under Rosetta, a Python that is built for both processors would start as Intel's, for which there is no MLX.
    if [ "$(sysctl -n sysctl.proc_translated 2>/dev/null)" = 1 ]; then
        exec arch -arm64 /bin/bash "$0" "$@"
    fi
    [ "$(uname -m)" = arm64 ] ||
        fail "MLX needs Apple silicon, and this shell runs on Intel. If the Mac has an M-series chip, leave Rosetta with 'arch -arm64 zsh'."
    macos=$(sw_vers -productVersion)
    [ "${macos%%.*}" -ge "$oldest_macos" ] ||
        fail "MLX needs macOS $oldest_macos or newer, and this is $macos. Update it in System Settings > General > Software Update."
fi

# rate_python PYTHON: prints "supported", "newer" for a version that may lack wheels, or else what is wrong.
rate_python() {
    "$1" -c '
import platform, sys, sysconfig
version = "%d.%d" % tuple(sys.version_info[:2])
if sys.version_info < (3, 11):
    print("is Python " + version + ", which is too old")
elif sys.argv[1] == "true" and platform.machine() != "arm64":
    print("is built for Intel and runs under Rosetta")
elif platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
    print("is a free-threaded build or not CPython")
else:
    print("supported" if version in sys.argv[2].split() else "newer")
' "$is_mac" "$python_versions" 2>/dev/null </dev/null || echo "was not found, or does not run"
}

python_remedy() {
    if command -v uv >/dev/null; then
        echo "Run 'uv python install 3.13', then this again."
    elif $is_mac; then
        echo "Run 'brew install python@3.13' (with the Homebrew in /opt/homebrew) or install 3.13 from python.org, then run this again."
    else
        echo "Install Python 3.13, or set PYTHON to its path."
    fi
}

# Prints one Python a line, the preferred ones first. Over ssh, Homebrew is often not on PATH.
python_candidates() {
    local version
    echo python3
    for version in $python_versions; do
        echo "python$version"
        if $is_mac; then
            echo "${HOMEBREW_PREFIX:-/opt/homebrew}/bin/python$version"
            echo "/Library/Frameworks/Python.framework/Versions/$version/bin/python$version"
        fi
    done
    if command -v uv >/dev/null; then
        for version in $python_versions; do
            uv python find --system --no-project "$version" 2>/dev/null </dev/null || true
        done
    fi
    if $is_mac; then
        echo "${HOMEBREW_PREFIX:-/opt/homebrew}/bin/python3"
    fi
}

# find_python RATING: prints the first Python that is rated so. If PYTHON is set, no other counts.
find_python() {
    local candidate
    while IFS= read -r candidate; do
        if [ "$(rate_python "$candidate")" = "$1" ]; then
            echo "$candidate"
            return 0
        fi
    done <<<"${PYTHON:-$(python_candidates)}"
    return 1
}

# Only the few modules that are really imported get compiled, on first use, which saves minutes.
unset PYTHONDONTWRITEBYTECODE
pip_install() {
    local advice="Check the network and run this again."
    [ "$python_rating" = supported ] || advice="They may have no wheels for so new a Python. $(python_remedy)"
    "$venv/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check "$@" >&2 </dev/null ||
        fail "pip could not install the packages; its message is above. $advice"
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

# Sets $venv. In iCloud's folders, macOS keeps marking all that is in a folder such as .venv as hidden, and Python
# then skips the file that leads it to mlxserve. So on a Mac, .venv is only a link. iCloud leaves *.nosync alone.
place_environment() {
    local link="$root/.venv"
    venv="$link"
    $is_mac || return 0
    venv="$root/venv.nosync"
    if [ -d "$link" ] && [ ! -L "$link" ] && [ ! -e "$venv" ]; then
        mv "$link" "$venv"
    fi
    if [ ! -e "$link" ] && [ ! -L "$link" ]; then
        ln -s venv.nosync "$link"
    fi
}

# Makes $venv unless it already has the best Python that there is, and sets $python_rating.
make_environment() {
    local python present=none
    if "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        present=$(rate_python "$venv/bin/python")
    fi
    for python_rating in supported newer; do
        [ "$present" != "$python_rating" ] || return 0
        if python=$(find_python "$python_rating"); then
            [ "$present" = none ] || echo "Making $venv again with $python, for which our packages have wheels" >&2
            "$python" -m venv --clear "$venv" >&2 ||
                fail "could not make a virtual environment. On Debian or Ubuntu, install python3-venv."
            return 0
        fi
    done
    python=${PYTHON:-python3}
    fail "mlxserve needs Python 3.11 to 3.14, and $python $(rate_python "$python"). ${PYTHON:+Unset PYTHON, or point it at such a one. }$(python_remedy)"
}

# Leaves an up-to-date environment in $venv.
prepare_environment() {
    place_environment
    make_environment
    once dependencies "$(cksum <"$root/requirements.lock")" install_exactly -r "$root/requirements.lock"
    # The folder and the compiler count too: the install points at one, and builds the kernels with the other.
    local sources
    sources=$(find "$root/pyproject.toml" "$root/setup.py" "$root/cpu_kernels" "$root/metal_kernels/gguf_blocks.h" \
        -type f -exec cksum {} + | sort | cksum)
    once mlxserve "$sources $(command -v "${CXX:-c++}" || true)" pip_install --no-deps --editable "$root"
    if $is_mac; then
        # The mark stays on files that were moved or copied from a hidden folder.
        chflags nohidden "$venv"/lib/python*/site-packages/*.pth 2>/dev/null || true
    fi
}
