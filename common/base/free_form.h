// Keys whose names and values are the user's own, which a google.protobuf.Struct holds.
#pragma once

#include <nlohmann/json.hpp>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/struct.pb.h"

namespace muster {

// Code that walks a message treats such a field as one value.
inline bool IsFreeForm(const google::protobuf::FieldDescriptor& field) {
  return field.message_type() == google::protobuf::Struct::descriptor();
}

// With its names sorted, and whole numbers as integers. REQUIRES: it is a Struct.
nlohmann::ordered_json FreeFormToJson(const google::protobuf::Message& message);

// The inverse. REQUIRES: an object, and a Struct.
void FreeFormFromJson(const nlohmann::json& object, google::protobuf::Message* message);

}  // namespace muster
