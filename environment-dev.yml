# What the tests, the linters and the benchmarks' peers add to environment.yml.
channels:
  - conda-forge
dependencies:
  - gtest=1.17
  - gmock=1.17
  - clang-tools=22
  - clang-22
  - buf=1.66
  - shellcheck
  - ruff
  - mypy
  - pytest
  - pytorch=2.10.0=cpu_mkl*
  - transformers=5.17
  - safetensors
  - sentencepiece
  - seaweedfs=4
  - grpcurl
  - tensorboard
