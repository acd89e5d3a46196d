# What building and running Muster needs. `./run` installs it; nothing here has to be activated by hand.
channels:
  - conda-forge
dependencies:
  - libtorch=2.10.0=cpu_mkl*
  - libgrpc=1.80
  - libprotobuf=6.33.5
  - libabseil=20260107
  - libsqlite=3.54
  - sqlitecpp=3.3
  - spdlog=1.17
  - cli11=2.7
  - yaml-cpp=0.8
  - nlohmann_json=3.12
  - xxhash=0.8
  - libhwloc=2.15
  - libhwy=1.4
  - libsentencepiece=0.2
  - pcre2=10.47
  - libutf8proc=2.11
  - cxx-compiler
  - gxx=15
  - cmake=4
  - ninja=1.13
  - ccache=4
  - mold=2
  - pkg-config
