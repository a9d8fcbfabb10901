# Sourced by run.sh, test.sh and .ci/run: installs mftorch into .venv, with the extras in $EXTRAS.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin
stamp=$root/.venv/installed${EXTRAS:+-$EXTRAS}
if ! cat "$root/pyproject.toml" "$root/constraints.txt" | cmp -s - "$stamp"; then
    echo "Installing into $root/.venv. The first time takes a few minutes." >&2
    "${PYTHON:-python3}" -m venv "$root/.venv"
    "$bin/pip" install --quiet --constraint "$root/constraints.txt" --editable "$root${EXTRAS:+[$EXTRAS]}"
    cat "$root/pyproject.toml" "$root/constraints.txt" > "$stamp"
fi
