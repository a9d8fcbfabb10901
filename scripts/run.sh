#!/usr/bin/env bash
# Sets up mftorch if need be, and runs it with the given arguments.
set -euo pipefail
EXTRAS=
source "$(dirname "$0")/setup.sh"
exec "$bin/mftorch" "$@"
