set(records ${PROJECT_BINARY_DIR}/generated/coordinator/core/records.pb)
add_custom_command(
  OUTPUT ${records}.cc ${records}.h
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto -I ${PROJECT_SOURCE_DIR}
          --cpp_out=${PROJECT_BINARY_DIR}/generated ${CMAKE_CURRENT_SOURCE_DIR}/core/records.proto
  DEPENDS core/records.proto
  COMMENT "Generating records.proto")
add_library(muster_records STATIC EXCLUDE_FROM_ALL ${records}.cc ${records}.h)
target_compile_options(muster_records PRIVATE -O1 -w)
target_link_libraries(muster_records PUBLIC muster_contract)

muster_library(muster_coordinator FLAVOUR service FOLDERS core store service http
               LIBRARIES muster_common muster_records SQLiteCpp httplib::httplib anl dep::prometheus-cpp-core)
target_sources(muster_coordinator PRIVATE server.cc)
muster_program(muster-coordinator FLAVOUR service SOURCES main.cc LIBRARIES muster_coordinator CLI11::CLI11)

# cpp-httplib is slow to compile, so its files stay out of the batches.
set_source_files_properties(http/http_server.cc http/webhook.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

muster_embed(muster_coordinator DashboardFiles dashboard/* http/openapi.yaml)
