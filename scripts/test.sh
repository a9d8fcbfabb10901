#!/usr/bin/env bash
# Sets up mftorch if need be, and runs the tests. Arguments go to pytest.
set -euo pipefail
EXTRAS=dev
source "$(dirname "$0")/setup.sh"
cd "$root"
"$bin/python" -m compileall -q mftorch # once, for the many processes that the tests start
exec "$bin/pytest" --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
