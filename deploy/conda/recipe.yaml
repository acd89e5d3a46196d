# The CPU build as a conda package:
#   rattler-build build --recipe deploy/conda --channel conda-forge --output-dir /tmp/muster-package
# scripts/check-deploy.sh keeps the version and the pins equal to those of CMakeLists.txt, environment.yml and
# pyproject.toml.
package:
  name: muster
  version: 0.1.0

source:
  path: ../..

build:
  number: 0
  script:
    file: build.sh
    env:
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake 4.*
    - ninja 1.13.*
    - ccache 4.*
    - mold 2.*
    - pkg-config
  host:
    - libtorch 2.10.0.* cpu_mkl*
    - libgrpc 1.80.*
    - libprotobuf 6.33.5.*
    - libabseil 20260107.*
    - libsqlite 3.54.*
    - sqlitecpp 3.3.*
    - spdlog 1.17.*
    - cli11 2.7.*
    - yaml-cpp 0.8.*
    - nlohmann_json 3.12.*
    - xxhash 0.8.*
    - libhwloc 2.15.*
    - libhwy 1.4.*
    - onednn 3.13.* omp*
    - libsentencepiece 0.2.*
    - cpp-httplib 0.43.*
    - prometheus-cpp 1.3.*
    - aws-sdk-cpp 1.11.*
    - libcrc32c 1.1.*
    - openssl 3.*
    - zlib
    - pcre2 10.47.*
    - libutf8proc 2.11.*
    - python 3.12.*
    - pip
    # Linked through the packages above, and named here so that the package is pinned to them.
    - aws-crt-cpp
    - fmt
    - zstd
  run:
    - libtorch 2.10.0.* cpu_mkl*
    - onednn 3.13.* omp*
    # For the ingest helper and the Python client. build.sh adds pyarrow.
    - python 3.12.*
    - grpcio >=1.70,<2
    - protobuf >=6.32,<8
    - huggingface_hub >=1.32,<2
    - jinja2 >=3.1.6,<4

tests:
  - script:
      - muster --version
      - python -c "import muster; muster.Client()"
      - muster-coordinator --version
      - muster-worker --version
      - muster data prepare "$PREFIX/share/muster/examples/hunyuan-small.yaml"

about:
  summary: Trains language models on a cluster, and keeps them training when machines fail
