# Sourced by run.sh, test.sh and .ci/run: installs mftorch into .venv, with the extras in $EXTRAS.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin
stamp=$root/.venv/installed${EXTRAS:+-$EXTRAS}
if ! cat "$root/pyproject.toml" "$root/.python-version" | cmp -s - "$stamp"; then
    echo "Installing into $root/.venv. The first time takes a few minutes." >&2
    python=${PYTHON:-$(command -v "python$(cat "$root/.python-version")" || echo python3)}
    [ "$("$bin/python" --version 2>&1)" = "$("$python" --version)" ] || "$python" -m venv --clear "$root/.venv"
    if [ -n "$EXTRAS" ]; then # Box2D is compiled here, and does not ask for the SWIG that this takes
        "$bin/pip" install --quiet setuptools swig
        PATH=$bin:$PATH "$bin/pip" install --quiet --no-build-isolation box2d-py
    fi
    "$bin/pip" install --quiet --editable "$root${EXTRAS:+[$EXTRAS]}"
    cat "$root/pyproject.toml" "$root/.python-version" > "$stamp"
fi
