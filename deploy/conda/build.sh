#!/usr/bin/env bash
set -euo pipefail

# The project chooses its optimisation and warnings for each library, so the toolchain's flags give way to the paths.
export CXXFLAGS="-isystem $PREFIX/include"
export LDFLAGS="-L$PREFIX/lib -Wl,-rpath,$PREFIX/lib -Wl,-rpath-link,$PREFIX/lib"

launcher=
if [[ -n ${CCACHE_DIR:-} ]]; then
  launcher=ccache
  export CCACHE_BASEDIR=$SRC_DIR CCACHE_NOHASHDIR=1 CCACHE_COMPILERCHECK=content
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
fi

cmake -S . -B build-package -G Ninja -DCMAKE_PREFIX_PATH="$PREFIX" -DCMAKE_INSTALL_PREFIX="$PREFIX" \
  -DCMAKE_CXX_COMPILER_LAUNCHER="$launcher" -DCMAKE_LINKER_TYPE=MOLD -DMUSTER_PYTHON="$PREFIX/bin/python3"
cmake --build build-package --parallel "$(nproc)"
cmake --install build-package

# conda-forge's pyarrow needs another gRPC than ours, so the package keeps PyPI's beside the ingest helper.
env --unset PIP_NO_INDEX "$PREFIX/bin/python3" -m pip install --no-deps --only-binary :all: \
  --target "$PREFIX/lib/muster/python" "$(sed -n 's/^ *"\(pyarrow[<>=].*\)",$/\1/p' pyproject.toml)"

# So that the environment's Python imports the package `muster`. What it has itself comes first.
echo ../../muster/python >"$PREFIX/lib/python3.12/site-packages/muster.pth"
