find_package(GTest CONFIG REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

muster_flavour(service_test FLAGS -O0 LIBRARIES muster_contract GTest::gmock
               HEADERS ${MUSTER_STANDARD_HEADERS} ${MUSTER_SERVICE_HEADERS} <gmock/gmock.h>)
muster_library(muster_test_support FLAVOUR service_test FOLDERS support LIBRARIES muster_proto GTest::gmock_main)

muster_program(proto_tests FLAVOUR service_test FOLDERS proto LIBRARIES muster_test_support)
muster_program(coordinator_tests FLAVOUR service_test FOLDERS coordinator LIBRARIES muster_coordinator muster_test_support)
muster_program(worker_tests FLAVOUR service_test FOLDERS worker/agent worker/storage
               LIBRARIES muster_worker muster_test_support)
muster_program(data_tests FLAVOUR service_test FOLDERS worker/data LIBRARIES muster_data muster_test_support)
muster_program(data_probe FLAVOUR service_test SOURCES interop/data_probe.cc LIBRARIES muster_data)
muster_program(weights_tests FLAVOUR service_test FOLDERS worker/state worker/weights
               LIBRARIES muster_weights muster_test_support)
muster_program(client_tests FLAVOUR service_test FOLDERS client LIBRARIES muster_client muster_test_support)
add_dependencies(client_tests muster)
