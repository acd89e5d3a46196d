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
               LIBRARIES muster_proto muster_records SQLiteCpp httplib::httplib dep::prometheus-cpp-core)
target_sources(muster_coordinator PRIVATE server.cc)
muster_program(muster-coordinator FLAVOUR service SOURCES main.cc LIBRARIES muster_coordinator CLI11::CLI11)

# cpp-httplib's server is slow to compile, so its file stays out of the batches.
set_source_files_properties(http/http_server.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# A library of its own, so that a change to the dashboard recompiles nothing else.
file(GLOB assets CONFIGURE_DEPENDS dashboard/* http/openapi.yaml)
string(REPLACE ";" "|" asset_list "${assets}")
add_custom_command(
  OUTPUT assets.cc
  COMMAND ${CMAKE_COMMAND} -DFILES=${asset_list} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/assets.cc
          -P ${CMAKE_CURRENT_SOURCE_DIR}/http/embed.cmake
  DEPENDS ${assets} http/embed.cmake
  COMMENT "Embedding the dashboard"
  VERBATIM)
add_library(muster_assets STATIC EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/assets.cc)
set_target_properties(muster_assets PROPERTIES UNITY_BUILD OFF)
target_link_libraries(muster_coordinator PRIVATE muster_assets)
