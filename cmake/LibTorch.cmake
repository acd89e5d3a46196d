# Defines dep::torch, and the flavour of the code that needs nothing else.

find_package(Torch REQUIRED)
find_package(Threads REQUIRED)
# at::parallel_for is inline, and without OpenMP it quietly keeps to one thread.
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(dep::torch INTERFACE IMPORTED GLOBAL)
target_link_libraries(dep::torch INTERFACE torch Threads::Threads OpenMP::OpenMP_CXX)
target_compile_definitions(dep::torch INTERFACE USE_C10D_GLOO)
if(MUSTER_CUDA)
  target_compile_definitions(dep::torch INTERFACE MUSTER_CUDA USE_C10D_NCCL)
  find_path(NCCL_INCLUDE nccl.h REQUIRED HINTS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include)
  target_include_directories(dep::torch INTERFACE ${NCCL_INCLUDE})
endif()

set(MUSTER_STANDARD_HEADERS <algorithm> <atomic> <chrono> <condition_variable> <deque> <filesystem> <functional> <map>
    <memory> <mutex> <optional> <set> <span> <string> <thread> <unordered_map> <variant> <vector>)
muster_flavour(tensor FLAGS -O1 LIBRARIES dep::torch HEADERS ${MUSTER_STANDARD_HEADERS} <ATen/ATen.h> <ATen/Parallel.h>)
