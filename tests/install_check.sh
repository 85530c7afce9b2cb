#!/usr/bin/env bash
# Installs the last commit into new environments outside the checkout, from a wheel and from a git URL, and uses each
# from a folder that holds only a user's files. It downloads the dependencies once, and removes all that it makes.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python$(cat "$repository/.python-version")}
python=$("$python" -c "import sys; print(sys.executable)")  # a version manager may choose by the current folder
offline=()  # as in .ci/run: cut off the network, where there is a way to
[ ! -x "$repository/../shared/bin/offline" ] || offline=("$repository/../shared/bin/offline")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$repository" source

"$python" -m venv wheel
wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
wheel/bin/pip install --quiet "$(grep '^torch==' source/constraints.txt)"
wheel/bin/pip install --quiet --constraint source/constraints.txt dist/*.whl

# The second environment gets links to the first one's dependencies, and its own programs that use them.
"$python" -m venv git
cp -aln wheel/lib git/ || true
rm -r git/lib/*/site-packages/{orchestration,orchestration-*,trainables,search_spaces}
sed "1s|$work/wheel|$work/git|" wheel/bin/ray >git/bin/ray && chmod +x git/bin/ray
git/bin/pip install --quiet "git+file://$work/source"
rm -rf source

for environment in wheel git; do
  echo "== $environment"
  mkdir "$environment-home" "$environment's projéct"
  (cd "$environment's projéct" && env -u PYTHONPATH PATH="$work/$environment/bin:$PATH" "${offline[@]}" \
    python -I "$repository/tests/installed.py" "$work/$environment-home")
done

echo "== a missing extra, and the command in its message"
PATH="$work/git/bin:$PATH" && unset PYTHONPATH
advice=$(orchestrate check phantoms 2>&1) && exit 1
echo "$advice"
eval "${advice##*Run: } --quiet --constraint '$repository/constraints.txt'"
"${offline[@]}" orchestrate check phantoms | grep "ready to run"
