#!/usr/bin/env bash
# Installs the lowest versions that pyproject.toml allows into FOLDER, and runs the tests with them.
# Usage: bash scripts/reliability/lowest_versions.sh FOLDER [pytest's arguments]
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "${1:?Name a folder for the environment.}"
bin=$(cd "$1" && pwd)/bin
"${PYTHON:-python3}" -m venv "$1"
"$bin/pip" install --quiet uv pytest pytest-xdist
cd "$root"
"$bin/uv" pip install --quiet --python "$bin/python" --resolution lowest-direct --editable ".[box2d,minari,mujoco,onnx,submitit]"
exec "$bin/pytest" --numprocesses auto --maxprocesses 4 --dist worksteal "${@:2}"
