# Takes the place of environment.yml's LibTorch for `./run build --cuda`.
channels:
  - conda-forge
dependencies:
  - libtorch=2.10.0=cuda130_mkl*
  - nccl
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - libcusparse-dev
  - libcusolver-dev
