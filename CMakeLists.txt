cmake_minimum_required(VERSION 3.22)
project(Muster VERSION 0.1.0 LANGUAGES CXX)

option(MUSTER_CUDA "Build the engine with CUDA and NCCL" OFF)
option(MUSTER_TESTS "Define the test programs" OFF)
option(MUSTER_TENSOR_ONLY "Build only what needs LibTorch alone" OFF)

include(cmake/Targets.cmake)
if(NOT MUSTER_TENSOR_ONLY)
  # Before Torch, which would otherwise find Protobuf in its own way.
  include(cmake/Dependencies.cmake)
endif()
include(cmake/LibTorch.cmake)

if(NOT MUSTER_TENSOR_ONLY)
  add_subdirectory(proto)
  add_subdirectory(coordinator)
  add_subdirectory(client)
endif()
add_subdirectory(worker)
if(MUSTER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
