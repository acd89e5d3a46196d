# These know nothing of protobuf, gRPC or SQLite.
file(GLOB state_sources CONFIGURE_DEPENDS state/*.cc)
add_library(muster_state STATIC ${state_sources})
target_compile_options(muster_state PRIVATE -O2 ${MUSTER_WARNINGS})
muster_library(muster_device FLAVOUR tensor FOLDERS device LIBRARIES dep::torch)
add_subdirectory(kernels)
muster_library(muster_tensor FLAVOUR tensor FOLDERS comm parallel model optim train
               LIBRARIES muster_kernels muster_model muster_state ${CMAKE_DL_LIBS})
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT gloo_headers/gloo/${header}.h
       CONTENT "#include \"worker/engine/comm/gloo/gloo_declarations.h\"\n")
endforeach()
set_source_files_properties(comm/gloo/gloo_transport.cc PROPERTIES
                            COMPILE_OPTIONS "-idirafter;${CMAKE_CURRENT_BINARY_DIR}/gloo_headers")

muster_library(muster_data FLAVOUR service FOLDERS data tokenizer LIBRARIES muster_common dep::pcre2-8)
set_source_files_properties(tokenizer/added_tokens.cc tokenizer/bpe.cc tokenizer/bpe_tokenizer.cc
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O2)
muster_library(muster_weights FLAVOUR service FOLDERS weights LIBRARIES muster_data muster_state dep::torch_headers)
set_source_files_properties(weights/tuned_weights.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O3)

muster_flavour(engine FLAGS -O1 LIBRARIES muster_contract dep::torch
               HEADERS ${MUSTER_STANDARD_HEADERS} <ATen/ATen.h> <spdlog/spdlog.h> <muster/v1/worker.grpc.pb.h>)
muster_library(muster_engine FLAVOUR engine FOLDERS runtime tools LIBRARIES muster_tensor muster_data muster_weights)
muster_program(muster-engine FLAVOUR engine SOURCES main.cc LIBRARIES muster_engine)
if(MUSTER_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(muster-engine PRIVATE muster_cuda)
endif()
