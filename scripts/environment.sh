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

packages_in() { sed -n '/^dependencies:/,$s/^ *- *\([^ #]*\).*/\1/p' "$@"; }

# use_environment cpu|cuda [dev]: installs what is missing, and sets `prefix` and PATH.
use_environment() {
  local kind=$1 packages stamp installer verb=install
  prefix=$cache/env-$kind
  mapfile -t packages < <(packages_in environment.yml)
  if [[ $kind == cuda ]]; then
    mapfile -t packages < <(packages_in environment.yml | grep -v '^libtorch='; packages_in environment-cuda.yml)
    # Lets the CUDA packages install on a machine that only compiles them.
    export CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-13.0}
  fi
  if [[ ${2:-} == dev ]]; then
    mapfile -t -O "${#packages[@]}" packages < <(packages_in environment-dev.yml)
  fi
  stamp=$prefix/muster-$(printf '%s\n' "${packages[@]}" | sha256sum | cut -c1-16).installed
  if [[ ! -e $stamp ]]; then
    installer=$(find_installer)
    [[ -d $prefix/conda-meta ]] || verb=create
    say "Installing ${#packages[@]} packages into $prefix"
    mkdir -p "$cache"
    flock "$cache/install.lock" "$installer" "$verb" --yes --prefix "$prefix" --override-channels \
      --channel conda-forge "${packages[@]}" >&2
    touch "$stamp"
  fi
  export PATH=$prefix/bin:$PATH
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# configure FOLDER [CMAKE_FLAG]...: does nothing if the folder is configured with these flags already.
configure() {
  local folder=$1
  shift
  [[ -e $folder/build.ninja && $(cat "$folder/flags" 2>/dev/null) == "$prefix $*" ]] && return
  say "Configuring $folder"
  cmake -S . -B "$folder" -G Ninja --fresh --log-level=ERROR -Wno-dev \
    -DCMAKE_CXX_COMPILER="$prefix/bin/g++" -DCMAKE_CXX_COMPILER_LAUNCHER="$prefix/bin/ccache" \
    -DCMAKE_PREFIX_PATH="$prefix;$prefix/targets/x86_64-linux" -DCMAKE_LINKER_TYPE=MOLD "$@" >&2
  printf '%s\n' "$prefix $*" >"$folder/flags"
}
