# Source this with an extra's name. It installs the project with that extra into .venv, once.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
export PATH="$PWD/.venv/bin:$PATH" ORT_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1
stamp=".venv/installed-$1"
if ! cat pyproject.toml tools/constraints.txt | cmp -s - "$stamp"; then
  echo "Installing into .venv; the first time, this takes some minutes." >&2
  python -m pip install --quiet -c tools/constraints.txt -e ".[$1]"
  cat pyproject.toml tools/constraints.txt > "$stamp"
fi
