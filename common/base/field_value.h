// Reflection with one signature for every type, and for single and repeated fields alike.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "google/protobuf/message.h"

namespace muster {

// Numbers are widened, and an enum is its number as an int64_t.
using FieldValue = std::variant<bool, int64_t, uint64_t, double, std::string>;

// In the order of their declaration.
std::vector<const google::protobuf::FieldDescriptor*> FieldsOf(const google::protobuf::Descriptor& type);

// The length of a list. For a single field, 1 if it is set and 0 if not.
int CountValues(const google::protobuf::Message& message, const google::protobuf::FieldDescriptor& field);

// A single field ignores `index`, and gives its default when it is unset.
FieldValue GetValue(const google::protobuf::Message& message, const google::protobuf::FieldDescriptor& field,
                    int index = 0);
const google::protobuf::Message& GetSection(const google::protobuf::Message& message,
                                            const google::protobuf::FieldDescriptor& field, int index = 0);

// These set a single field, and add to a list.
void PutValue(google::protobuf::Message* message, const google::protobuf::FieldDescriptor& field,
              const FieldValue& value);
google::protobuf::Message* PutSection(google::protobuf::Message* message,
                                      const google::protobuf::FieldDescriptor& field);

// For a map from text to text.
std::map<std::string, std::string> GetMap(const google::protobuf::Message& message,
                                          const google::protobuf::FieldDescriptor& field);
void PutMapEntry(google::protobuf::Message* message, const google::protobuf::FieldDescriptor& field,
                 const std::string& name, const std::string& text);

}  // namespace muster
