#!/bin/sh
# Prints the Python to build .venv from: the argument if there is one, else the best installed.
# Python 3.11 gets megatron-core 0.16 at most. On 3.13, megatron-core 0.21.0 refuses to load its
# own checkpoints, and past 3.13 it has no wheels.

try() {
    # Running it also weeds out pyenv's shims for versions that are not selected.
    if "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        echo "$1"
        exit 0
    fi
}

if [ -n "$1" ]; then
    try "$1"
else
    for version in 3.12 3.13 3.11 3; do
        try "python$version"
        for python in "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
            try "$python"
        done
    done
    try python3.14
    try python
fi
echo "mega_adapt needs Python 3.11 or later with its venv module (on Debian, python3-venv)." >&2
echo "Install one, or name it: make PYTHON=/path/to/python" >&2
exit 1
