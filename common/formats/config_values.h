// Single values of a config.json, and the fields of a ModelSpec that they give. Every error names the key.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/status/status.h"
#include "common/formats/families.h"
#include "muster/v1/job.pb.h"

namespace muster {

// INVALID_ARGUMENT: "`key` is `value`, but Muster supports only `supported`".
absl::Status RefuseKey(std::string_view key, const nlohmann::json& value, std::string_view supported);
absl::Status CheckFixedKey(const nlohmann::json& config, const FixedKey& row);

// `path` is that of a field, such as "moe.top_k". Setting a list adds an item to it.
bool HasModelField(v1::ModelSpec model, std::string_view path);
nlohmann::json GetModelField(v1::ModelSpec model, std::string_view path);
absl::Status SetModelField(v1::ModelSpec* model, std::string_view path, std::string_view key,
                           const nlohmann::json& value);

// The number under `key`, or `otherwise` if there is none or it is null.
absl::StatusOr<double> NumberOr(const nlohmann::json& object, std::string_view key, double otherwise);

}  // namespace muster
