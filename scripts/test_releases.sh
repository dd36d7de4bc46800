#!/bin/sh
# Usage: test_releases.sh PYTHON RELEASE...
# Runs the tests on each megatron-core release, and then puts the installed one back.
# A second copy on PYTHONPATH would not do: megatron is a namespace package, so releases would mix.
set -eu
python=$1
shift

use() { "$python" -m pip install --quiet --no-deps "megatron-core==$1"; }

installed=$("$python" -c 'from importlib.metadata import version; print(version("megatron-core"))')
trap 'use "$installed"' EXIT
trap 'exit 130' INT TERM

failed=
for release; do
    echo "megatron-core $release"
    use "$release" && "$python" -m pytest -n 2 || failed="$failed $release"
done
if [ -n "$failed" ]; then
    echo "Failed on megatron-core$failed" >&2
    exit 1
fi
