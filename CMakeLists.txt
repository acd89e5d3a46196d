cmake_minimum_required(VERSION 3.22)
project(Muster VERSION 0.1.0 LANGUAGES CXX)

option(MUSTER_CUDA "Build the engine with CUDA and NCCL, against the PyTorch in MUSTER_SITE_PACKAGES" OFF)
option(MUSTER_TESTS "Define the test programs" OFF)
option(MUSTER_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

# Some packages set this and some do not, which would change every flag at the second configuration.
set(THREADS_PREFER_PTHREAD_FLAG ON)

include(cmake/Targets.cmake)
# Before Torch, which would otherwise find Protobuf in its own way.
include(cmake/Dependencies.cmake)
include(cmake/LibTorch.cmake)

include(cmake/Contract.cmake)
add_subdirectory(common)
add_subdirectory(coordinator)
add_subdirectory(client)
add_subdirectory(worker)
include(cmake/Helpers.cmake)
include(cmake/Install.cmake)
if(MUSTER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
