# Sourced by the other tools. `prepare EXTRAS` makes .venv on first use, and installs again when the requirements change.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
constraints=$root/tools/constraints.txt
pip_install() { "$venv/bin/python" -m pip install "$@"; }
optional=atari,box2d,dm-control,envpool,foraging,highway,minari,minatar,minigrid,mpe,mujoco,onnx,parquet,pettingzoo,popgym,postgresql,robotics,s3,video

# From here on, another venv, which has each requirement at the lower bound that pyproject.toml states.
use_lowest() {
  venv=$root/.venv-lowest
  constraints=$venv/constraints.txt
  optional=${optional/minari,/}  # it needs NumPy 2, and .venv has it at its lower bound
  mkdir -p "$venv"
  "${PYTHON:-python3}" "$root/tools/lowest.py" >"$constraints"
  # pip would download hundreds of releases in search of those that fit such old ones.
  pip_install() { "$venv/bin/python" -m pip install uv && "$venv/bin/python" -m uv pip install --compile-bytecode "$@"; }
}

prepare() {
  local extras=$1 stamp=$venv/.installed-${1:-plain} wanted
  wanted=$(cat "$root/pyproject.toml" "$constraints" | cksum)
  [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
  echo "Installing rl_lightning${extras:+[$extras]} into $venv. The first time takes a few minutes." >&2
  if [ ! -x "$venv/bin/pip" ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed. Set PYTHON to one.")'
    "${PYTHON:-python3}" -m venv "$venv"
  fi
  if ! pip_install -c "$constraints" -e "$root${extras:+[$extras]}" >"$venv/install.log" 2>&1; then
    tail -n 30 "$venv/install.log" >&2
    exit 1
  fi
  echo "$wanted" >"$stamp"
}
