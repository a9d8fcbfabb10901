#!/usr/bin/env bash
# Installs the committed checkout into a clean environment, from a wheel and from its git URL, and each time
# composes every config and runs the main job from an empty folder.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python3 -m venv venv
git clone --quiet "$root" clone
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./clone
mkdir empty
cd empty
for package in "$scratch"/wheels/*.whl "git+file://$root"; do
    ../venv/bin/pip install --quiet "$package"
    for config in "$scratch"/clone/conf/*/*.yaml; do
        ../venv/bin/mftorch "$(basename "$(dirname "$config")")=$(basename "$config" .yaml)" --cfg job > /dev/null
    done
    time ../venv/bin/mftorch hydra.run.dir=run
    ../venv/bin/mftorch report run
    rm -r run
    ../venv/bin/pip uninstall --quiet --yes mftorch
done
