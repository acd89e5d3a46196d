# These know nothing of protobuf, gRPC or SQLite, so they build against an installed PyTorch alone.
file(GLOB state_sources CONFIGURE_DEPENDS state/*.cc)
add_library(muster_state STATIC ${state_sources})
target_compile_options(muster_state PRIVATE -O2 ${MUSTER_WARNINGS})
muster_library(muster_tensor FLAVOUR tensor FOLDERS kernels parallel model optim train LIBRARIES muster_state dep::torch)
if(MUSTER_TENSOR_ONLY)
  return()
endif()

muster_library(muster_worker FLAVOUR service FOLDERS agent storage LIBRARIES muster_proto dep::hwloc)
muster_program(muster-worker FLAVOUR service SOURCES agent/main.cc LIBRARIES muster_worker CLI11::CLI11)

muster_library(muster_data FLAVOUR service FOLDERS data LIBRARIES muster_proto dep::pcre2-8)
muster_library(muster_weights FLAVOUR service FOLDERS weights LIBRARIES muster_proto muster_state)
