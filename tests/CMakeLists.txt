find_package(GTest CONFIG REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Each program named *_tests is one CTest test. Starting a process for each case would take longer than the cases.
function(muster_register_tests)
  get_directory_property(targets BUILDSYSTEM_TARGETS)
  list(FILTER targets INCLUDE REGEX "_tests$")
  foreach(target ${targets})
    add_test(NAME ${target} COMMAND ${target} --gtest_brief=1)
  endforeach()
  set_tests_properties(training_tests training_tests_stand_in PROPERTIES COST 100)
  set_tests_properties(device_tests kernel_tests_stand_in training_tests_stand_in
                       PROPERTIES ENVIRONMENT MUSTER_STAND_IN_GPUS=2)
endfunction()
cmake_language(DEFER CALL muster_register_tests)

muster_flavour(tensor_test FLAGS -O0 LIBRARIES dep::torch GTest::gmock
               HEADERS ${MUSTER_STANDARD_HEADERS} <ATen/ATen.h> <gmock/gmock.h>)
# A stand-in for a GPU. It is linked as objects, since it registers itself.
muster_sources(stand_in_sources stand_in)
add_library(stand_in OBJECT ${stand_in_sources} ${PROJECT_BINARY_DIR}/empty.cc)
muster_use_flavour(stand_in tensor)
# Apart from the others, which fork their ranks and so must never start ATen's threads themselves.
muster_program(kernel_tests FLAVOUR tensor_test FOLDERS worker/engine/kernels
               LIBRARIES stand_in muster_tensor GTest::gmock_main)
# The kernels choose their code by the processor, so they are also run as on older ones.
function(muster_test_kernels_with aten_level onednn_level)
  add_test(NAME kernel_tests_${aten_level} COMMAND kernel_tests --gtest_brief=1 --gtest_filter=-*GpuPrograms*)
  set_tests_properties(kernel_tests_${aten_level} PROPERTIES
                       ENVIRONMENT "ATEN_CPU_CAPABILITY=${aten_level};ONEDNN_MAX_CPU_ISA=${onednn_level}")
endfunction()
muster_test_kernels_with(avx2 AVX2)
muster_test_kernels_with(default SSE41)
muster_program(training_tests FLAVOUR tensor_test
               FOLDERS worker/engine/comm worker/engine/model worker/engine/optim worker/engine/train
               LIBRARIES stand_in muster_tensor GTest::gmock_main)
muster_program(device_tests FLAVOUR tensor_test FOLDERS worker/engine/device
               LIBRARIES stand_in muster_tensor GTest::gmock_main)
add_test(NAME kernel_tests_stand_in COMMAND kernel_tests --gtest_brief=1 --gtest_filter=Kernels/*-*GpuPrograms*)
add_test(NAME training_tests_stand_in COMMAND training_tests --gtest_brief=1 --gtest_filter=-Gloo*)
muster_program(engine_on_stand_in FLAVOUR engine SOURCES ../worker/engine/main.cc LIBRARIES stand_in muster_engine)
foreach(library gpu_driver slow_memory stale_lookups)
  add_library(${library} MODULE preload/${library}.cc)
  target_compile_options(${library} PRIVATE ${MUSTER_WARNINGS})
  target_link_libraries(${library} PRIVATE ${CMAKE_DL_LIBS})
endforeach()

muster_flavour(service_test FLAGS -O0 LIBRARIES muster_contract GTest::gmock
               HEADERS ${MUSTER_STANDARD_HEADERS} ${MUSTER_SERVICE_HEADERS} <gmock/gmock.h>)
muster_library(muster_test_support FLAVOUR service_test FOLDERS support LIBRARIES muster_common GTest::gmock_main)

muster_program(common_tests FLAVOUR service_test FOLDERS common/base common/host common/rpc common/formats common/job
               LIBRARIES muster_test_support)
# Apart, since the search for deadlocks is too slow for the sanitizers.
muster_program(schedule_tests FLAVOUR service_test FOLDERS common/model LIBRARIES muster_test_support)
muster_program(coordinator_tests FLAVOUR service_test FOLDERS coordinator LIBRARIES muster_coordinator muster_test_support)
muster_program(worker_tests FLAVOUR service_test FOLDERS worker/agent LIBRARIES muster_worker muster_test_support)
add_dependencies(worker_tests muster-worker)
muster_program(data_tests FLAVOUR service_test FOLDERS worker/engine/data LIBRARIES muster_data muster_test_support)
# Where the programs here look for the ingest helper.
file(CREATE_LINK ../bin/muster-ingest ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/muster-ingest SYMBOLIC)
muster_program(data_probe FLAVOUR service_test SOURCES interop/data_probe.cc LIBRARIES muster_data)
muster_program(weights_tests FLAVOUR service_test FOLDERS worker/engine/state worker/engine/weights
               LIBRARIES muster_weights muster_test_support)
muster_program(client_tests FLAVOUR service_test FOLDERS client LIBRARIES muster_client muster_test_support)
add_dependencies(client_tests muster)
muster_program(fuzz_tests FLAVOUR service_test FOLDERS fuzz LIBRARIES muster_client muster_data muster_test_support)
set_source_files_properties(fuzz/replay_test.cc PROPERTIES
                            COMPILE_DEFINITIONS MUSTER_FUZZ_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/corpus")
muster_program(logits_probe FLAVOUR engine SOURCES interop/logits_probe.cc LIBRARIES muster_engine)
muster_program(coordinator_load FLAVOUR service SOURCES bench/coordinator_load.cc LIBRARIES muster_common)
muster_program(data_timing FLAVOUR service SOURCES bench/data_timing.cc LIBRARIES muster_data)
