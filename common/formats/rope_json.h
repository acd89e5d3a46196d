// Between a ModelSpec and the keys of rotary positions in a config.json.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/status.h"
#include "muster/v1/job.pb.h"

namespace muster {

// One set of parameters, as in transformers' `rope_parameters`.
struct RopeSection {
  // Its place in the file, for errors.
  std::string key;
  nlohmann::json values;

  // Null if it names none.
  const nlohmann::json& type() const;
  std::string TypeKey() const { return values.contains("rope_type") ? "rope_type" : "type"; }
};

// In either spelling, with those of its keys that may stand outside it.
RopeSection FindRopeSection(const nlohmann::json& config);
// Sets the base and the scaling. REQUIRES: the model has its max_positions.
absl::Status ReadRopeSection(const RopeSection& rope, v1::ModelSpec* model);

// The type and the scaling's keys, without the base.
nlohmann::json RopeScalingJson(const v1::ModelSpec& model);
// Writes `scaling` and the base in both spellings.
void WriteRopeSection(const v1::ModelSpec& model, nlohmann::json scaling, nlohmann::json& config);

}  // namespace muster
