# The code that protoc generates from proto/muster/v1.

set(generated_dir ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})
set(generated)
foreach(name options job state folder client node worker script tool)
  set(stem ${generated_dir}/muster/v1/${name})
  set(outputs ${stem}.pb.cc ${stem}.pb.h)
  set(grpc_flags)
  if(name MATCHES "client|node|worker")
    list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    set(grpc_flags --grpc_out=${generated_dir} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --cpp_out=${generated_dir} ${grpc_flags}
            ${PROJECT_SOURCE_DIR}/proto/muster/v1/${name}.proto
    DEPENDS proto/muster/v1/${name}.proto
    COMMENT "Generating ${name}.proto")
  list(APPEND generated ${outputs})
endforeach()

add_library(muster_contract STATIC ${generated})
target_include_directories(muster_contract SYSTEM PUBLIC ${generated_dir})
set_target_properties(muster_contract PROPERTIES UNITY_BUILD OFF)
target_compile_options(muster_contract PRIVATE -O1 -w)
target_link_libraries(muster_contract PUBLIC gRPC::grpc++ protobuf::libprotobuf absl::status absl::statusor
                      absl::strings absl::str_format absl::time absl::synchronization absl::flat_hash_map
                      absl::flat_hash_set absl::cleanup absl::check absl::random_random spdlog::spdlog)
