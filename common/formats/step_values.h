// The numbers in a step's row besides those that every row has.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "muster/v1/state.pb.h"

namespace muster {

// The most names that a `command` job's rank may report, besides the usual ones.
inline constexpr int kMaxExtraNames = 32;
inline constexpr size_t kLongestExtraName = 64;

// No spreadsheet takes such a name for a formula, and no tracker refuses it.
inline bool IsExtraName(std::string_view name) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.' || c == '/'; };
  return !name.empty() && name.size() <= kLongestExtraName && absl::ascii_isalpha(name[0]) &&
         std::ranges::all_of(name, allowed);
}

// A `command` job may report a step again with more values. The row that has more replaces the other.
inline int CountFurtherValues(const v1::StepMetrics& row) { return row.extra_size() + (row.has_eval_loss() ? 1 : 0); }

// By name. They are those that have no place of their own in tables and charts.
inline std::map<std::string, double> ExtraValues(const v1::StepMetrics& row) {
  std::map<std::string, double> values(row.extra().begin(), row.extra().end());
  if (row.has_balance_loss()) values["balance_loss"] = row.balance_loss();
  if (row.has_z_loss()) values["z_loss"] = row.z_loss();
  if (row.has_reward_margin()) values["reward_margin"] = row.reward_margin();
  if (row.has_reward_accuracy()) values["reward_accuracy"] = row.reward_accuracy();
  return values;
}

}  // namespace muster
