#!/usr/bin/env bash
# Installs Muster outside the checkout, as a user would, and trains and self-tests there. Each mode compiles the product.
#
#   scripts/check-install.sh wheel     runs ./run wheel, installs it into a fresh virtual environment
#   scripts/check-install.sh git       the same through pip install git+file://, of HEAD
#   scripts/check-install.sh package   builds the conda package and installs it into a fresh environment
#   scripts/check-install.sh clone     clones HEAD from a file:// URL, runs ./run build, and cmake --install
#
# A failed check keeps its folder.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
source scripts/environment.sh
source scripts/deploy-tools.sh

install_with_pip() {
  "${PYTHON:-python3}" -m venv "$scratch/prefix"
  "$scratch/prefix/bin/pip" install --quiet "$1"
}

install_wheel() {
  ./run wheel
  local wheel=(dist/muster_train-*.whl)
  (($(stat --format %s "${wheel[0]}") <= 55000000)) || die "${wheel[0]} is larger than 55 MB"
  install_with_pip "${wheel[0]}"
}

install_git() { install_with_pip "git+file://$PWD"; }

install_package() {
  use_deploy_tools
  CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} rattler-build build --recipe deploy/conda --channel conda-forge \
    --output-dir "$scratch/channel" --test skip --package-format conda:3
  "$(find_installer)" create --yes --prefix "$scratch/prefix" --override-channels \
    --channel "file://$scratch/channel" --channel conda-forge "file://$scratch/channel::muster"
  rm -rf "$scratch/channel"
}

install_clone() {
  git clone --quiet "file://$PWD" "$scratch/clone"
  (cd "$scratch/clone" && ./run build)
  "$cache/env-cpu/bin/cmake" --install "$scratch/clone/build" --prefix "$scratch/prefix"
  rm -rf "$scratch/clone"
}

# With none of the caller's variables, and neither the source nor the build to fall back on.
as_new_user() { env --ignore-environment --chdir "$scratch/home" HOME="$scratch/home" PATH=/usr/bin:/bin "$@"; }

train_example() {
  local bin=$scratch/prefix/bin program
  mkdir "$scratch/home"
  for program in muster muster-coordinator muster-worker; do as_new_user "$bin/$program" --version; done
  as_new_user timeout 900 "$bin/muster" run "$scratch/prefix/share/muster/examples/hunyuan-small.yaml" \
    --set output_dir=run
  compgen -G "$scratch/home/run/checkpoints/*/COMMITTED" >/dev/null || die "the example left no checkpoint"
}

# A table needs pyarrow, and a template Jinja2. The refusal in offline mode comes from huggingface_hub.
try_helper() {
  local muster=$scratch/prefix/bin/muster refusal
  (use_environment && python -c 'import sys, pyarrow, pyarrow.parquet as parquet
parquet.write_table(pyarrow.table({"instruction": ["Say yes."], "output": ["Yes."]}), sys.argv[1])' "$scratch/home/chats.parquet")
  echo '{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}' \
    >"$scratch/home/chat.jinja"
  cat >"$scratch/home/chats.yaml" <<END
model: {family: llama, layers: 1, hidden: 16, heads: 2}
data: {train: [chats.parquet], tokenizer: bytes, seq_len: 64, chat: {jinja: chat.jinja}}
train: {steps: 1}
END
  as_new_user "$muster" data prepare chats.yaml
  refusal=$(as_new_user HF_HUB_OFFLINE=1 "$muster" check chats.yaml --set model.from=hf://some/model 2>&1) || true
  [[ $refusal == *"HF_HUB_OFFLINE is set"* ]] || die "hf:// does not work: $refusal"
}

# The package `muster`, on a cluster of one node: a sweep through the client, and a script with muster.State.
try_package() {
  local examples=$scratch/prefix/share/muster/examples
  # An install by CMake brings no Python of its own.
  [[ -x $scratch/prefix/bin/python ]] || return 0
  cat >"$scratch/home/package.sh" <<END
trap 'kill \$(jobs -p)' EXIT
muster-coordinator --listen 127.0.0.1:0 --http off --state-dir coordinator &
until [ -s coordinator/address ]; do sleep 0.1; done
export MUSTER_ADDR=\$(cat coordinator/address) MUSTER_TOKEN_FILE=\$PWD/coordinator/admin.token
muster-worker --slots 2 --device cpu &
python $examples/sweep.py run $examples/translations.jsonl --to best
muster wait "\$(muster submit $examples/fsdp.yaml --set output_dir=fsdp --set 'command=[python, fsdp_train.py, --steps, 5]')"
END
  as_new_user PATH="$scratch/prefix/bin:/usr/bin:/bin" timeout 900 bash -e package.sh
  [[ -e $scratch/home/best/config.json ]] || die "the sweep exported nothing"
  compgen -G "$scratch/home/fsdp/checkpoints/*/COMMITTED" >/dev/null || die "the script left no checkpoint"
}

[[ $# == 1 && $1 =~ ^(wheel|git|package|clone)$ ]] || die "usage: scripts/check-install.sh wheel|git|package|clone"
scratch=$(mktemp --directory --tmpdir muster-install.XXXXXX)
say "Working in $scratch"
"install_$1"
train_example
try_helper
try_package
as_new_user "$scratch/prefix/bin/muster" selftest --quick
rm -rf "$scratch"
say "It installs and trains: $1"
