# Everything but LibTorch. environment.yml pins the versions.

find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(httplib CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(SQLiteCpp CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)

# Defines dep::NAME for a library that ships no CMake package, or one that brings flags of its own.
function(muster_find_library name header)
  find_library(${name}_LIBRARY ${name} REQUIRED)
  find_path(${name}_INCLUDE ${header} REQUIRED)
  add_library(dep::${name} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(dep::${name} PROPERTIES IMPORTED_LOCATION ${${name}_LIBRARY}
                                                INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE})
endfunction()

find_package(OpenSSL REQUIRED)

muster_find_library(aws-cpp-sdk-core aws/core/Aws.h)
muster_find_library(aws-cpp-sdk-s3 aws/s3/S3Client.h)
muster_find_library(aws-crt-cpp aws/crt/Api.h)
muster_find_library(crc32c crc32c/crc32c.h)
muster_find_library(prometheus-cpp-core prometheus/text_serializer.h)
muster_find_library(hwloc hwloc.h)
muster_find_library(pcre2-8 pcre2.h)
muster_find_library(sentencepiece sentencepiece_processor.h)
muster_find_library(utf8proc utf8proc.h)
muster_find_library(xxhash xxhash.h)
