#!/bin/sh
# Usage: test_releases.sh PYTHON "RELEASE..." COMMAND...
# Runs the command on each megatron-core release, and then puts the installed one back.
# A second copy on PYTHONPATH would not do: megatron is a namespace package, so releases would mix.
set -eu
python=$1
releases=$2
shift 2

use() { "$python" -m pip install --quiet --no-deps --no-compile "megatron-core==$1"; }

installed=$("$python" -c 'from importlib.metadata import version; print(version("megatron-core"))')
trap 'use "$installed"' EXIT
trap 'exit 130' INT TERM

failed=
for release in $releases; do
    echo "megatron-core $release"
    use "$release" && "$@" || failed="$failed $release"
done
if [ -n "$failed" ]; then
    echo "Failed on megatron-core$failed" >&2
    exit 1
fi
