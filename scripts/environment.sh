# shellcheck shell=bash
# Makes the pinned conda-forge environment, outside the checkout, and configures builds in it. Sourced by `run`.

cache=${MUSTER_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/muster}

say() { printf '==> %s\n' "$*" >&2; }
die() {
  printf 'run: %s\n' "$*" >&2
  exit 2
}

find_installer() {
  command -v micromamba || command -v mamba || command -v conda ||
    die "Muster's dependencies come from conda-forge, and none of micromamba, mamba or conda is on the PATH.
Install one (https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html) and run this again."
}

digest() { sha256sum | cut -c1-16; }

packages_in() { sed --separate -n '/^dependencies:/,$s/^ *- *\([^ #]*\).*/\1/p' "$@"; }

# The libraries of the ingest helper and the Python client, in a form that both conda and pip take.
helper_requirements() { sed -n '/# The ingest helper/,/^]/s/^ *"\(.*\)",$/\1/p' pyproject.toml; }

# install_packages PREFIX LINES: those packages, from conda-forge. It does nothing the second time.
install_packages() {
  local packages stamp installer verb=install
  mapfile -t packages <<<"$2"
  stamp=$1/muster-$(printf '%s\n' "${packages[@]}" | digest).installed
  [[ -e $stamp ]] && return
  installer=$(find_installer)
  [[ -d $1/conda-meta ]] || verb=create
  say "Installing ${#packages[@]} packages into $1"
  mkdir -p "$cache"
  flock "$cache/install.lock" "$installer" "$verb" --yes --prefix "$1" --override-channels \
    --channel conda-forge "${packages[@]}" >&2
  touch "$stamp"
}

# use_environment [dev]: installs what is missing, and sets `prefix` and PATH.
use_environment() {
  prefix=$cache/env-cpu
  # conda-forge's pyarrow needs another gRPC than ours, so that one comes from pip.
  install_packages "$prefix" "$(packages_in environment.yml ${1:+environment-dev.yml} && helper_requirements | grep -v ^pyarrow)"
  helper_requirements >"$prefix/helper.txt"
  pip_install "$prefix" "$prefix/helper.txt"
  export PATH=$prefix/bin:$PATH
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# pip_install PREFIX FILE [PIP_FLAG]...: for what conda-forge lacks. It does nothing the second time.
pip_install() {
  local stamp
  stamp=$1/muster-$(digest <"$2").installed
  [[ -e $stamp ]] && return
  say "Installing $2 into $1"
  "$1/bin/python" -m pip install --quiet --root-user-action ignore --requirement "$2" "${@:3}" >&2 && touch "$stamp"
}

# The CUDA compiler, and the PyTorch that the wheel depends on. It sets `cuda_prefix`.
use_cuda() {
  cuda_prefix=$cache/env-nvcc
  # The variable lets the CUDA packages install on a machine that only compiles them.
  CONDA_OVERRIDE_CUDA=13.0 install_packages "$cuda_prefix" "$(packages_in environment-cuda.yml)"
  grep -o 'torch==[0-9.]*' pyproject.toml >"$cuda_prefix/torch.txt"
  pip_install "$cuda_prefix" "$cuda_prefix/torch.txt" --no-compile
}

# use_peer NAME FILE [VENV_FLAG]...: a virtual environment for one peer, whose needs would clash with the others'.
use_peer() {
  [[ -x $cache/$1/bin/python ]] || python -m venv "${@:3}" "$cache/$1"
  pip_install "$cache/$1" "$2"
}

# compile FOLDER "CMAKE_FLAGS" TARGET...: configures the folder if it has other flags. One build runs in it at a time.
compile() (
  local folder=$1 flags
  read -ra flags <<<"$2"
  mkdir -p "$folder"
  exec 9>"$folder/lock"
  flock 9
  if [[ ! -e $folder/build.ninja || $(cat "$folder/flags" 2>/dev/null) != "$prefix $2" ]]; then
    say "Configuring $folder"
    rm -f "$folder/CMakeCache.txt"
    cmake -S . -B "$folder" -G Ninja -DCMAKE_CXX_COMPILER="$prefix/bin/g++" -DCMAKE_LINKER_TYPE=MOLD \
      -DCMAKE_CXX_COMPILER_LAUNCHER="$prefix/bin/ccache" -DCMAKE_PREFIX_PATH="$prefix;$prefix/targets/x86_64-linux" \
      "${flags[@]}" >"$folder/configure.log" 2>&1 || die "$(cat "$folder/configure.log")"
    printf '%s\n' "$prefix $2" >"$folder/flags"
  fi
  ninja -C "$folder" -j "$(nproc)" -k 20 "${@:3}" 9>&- >&2
)
