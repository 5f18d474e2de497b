#!/usr/bin/env bash
# Runs tests on a Windows build of Python under Wine: by default the numerics and resumed training.
#
#   scripts/wine.sh DIRECTORY [PYTEST ARGUMENTS]
#
# DIRECTORY keeps that Python between runs. Needs Wine (Debian's wine and wine64) and micromamba.
set -euo pipefail
directory=$(realpath -m "${1:?give a directory for the Windows Python}")
shift
cd "$(dirname "$0")/.."

export WINEPREFIX="$directory/prefix" WINEDEBUG=-all

if [ ! -e "$directory/ready" ]; then
  micromamba create --yes --quiet --prefix "$directory/python" --platform win-64 \
    --channel conda-forge python=3.11
  # pip evaluates markers for the system that it runs on, so it would leave out colorama. Later releases
  # of safetensors and typer need bcryptprimitives.dll, which Windows has and Wine 8 lacks.
  python3 -m pip install --quiet --target "$directory/python/Lib/site-packages" \
    --platform win_amd64 --python-version 3.11 --only-binary=:all: \
    . pytest colorama safetensors==0.4.3 typer==0.16.0
  rm -r "$directory"/python/Lib/site-packages/mnistlm*  # the checkout's own is tested
  wine winecfg -v win10
  touch "$directory/ready"
fi

[ $# -gt 0 ] || set -- tests/engine tests/training tests/cli/test_fault_tolerance.py
export WINEPATH PYTHONPATH
WINEPATH=$(winepath --windows "$directory/python/Library/bin")
PYTHONPATH=$(winepath --windows "$PWD")
# Wine's own C runtime lacks functions that NumPy and numba call, so the Python's copies are used.
export WINEDLLOVERRIDES=ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n
wine "$directory/python/python.exe" -m pytest -q -p no:cacheprovider "$@" 2>&1 </dev/null | cat
