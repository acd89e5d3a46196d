// The objects on a line of JSONL.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace muster {

// Visits each object of a line of valid UTF-8: none if it is blank, and several where files without a final newline
// were joined. Python's NaN and Infinity read as null. A fault of the line is INVALID_ARGUMENT.
using JsonRowVisitor = absl::FunctionRef<absl::Status(const nlohmann::json& row, std::string_view as_text)>;
absl::Status ForEachJsonRow(std::string_view line, JsonRowVisitor visit);

}  // namespace muster
