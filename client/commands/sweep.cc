#include "client/commands/sweep.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"

namespace muster::client {
namespace {

constexpr size_t kLongestLabelledValue = 24;

struct SweepAxis {
  std::string key;
  std::vector<std::string> values;
};

std::vector<std::string> SplitSweptValues(std::string_view text) {
  std::vector<std::string> values(1);
  int depth = 0;
  char quote = 0;
  bool escaped = false;
  for (const char c : text) {
    if (quote != 0) {
      if (c == quote && !escaped) quote = 0;
      escaped = !escaped && quote == '"' && c == '\\';
    } else if (c == '"' || c == '\'') {
      // As in YAML, one in the middle of a word is a letter.
      if (values.back().empty() || !absl::ascii_isalnum(values.back().back())) quote = c;
    } else if (c == ',' && depth == 0) {
      values.emplace_back();
      continue;
    } else {
      depth += (c == '[' || c == '{' ? 1 : 0) - (c == ']' || c == '}' ? 1 : 0);
    }
    values.back() += c;
  }
  for (std::string& value : values) absl::StripAsciiWhitespace(&value);
  return values;
}

std::string_view KeyOfAssignment(std::string_view assignment) {
  return absl::StripAsciiWhitespace(assignment.substr(0, assignment.find('=')));
}

absl::StatusOr<SweepAxis> ReadSweepAxis(std::string_view sweep, std::set<std::string_view>& keys_given) {
  const auto fault = [&](std::string_view what) {
    return absl::InvalidArgumentError(absl::StrCat("--sweep ", sweep, ": ", what));
  };
  const std::string_view key = KeyOfAssignment(sweep);
  if (key.empty() || !absl::StrContains(sweep, '='))
    return fault("write a key and values, as in optimizer.lr=1e-5,3e-5");
  if (key == "name" || key == "output_dir") return fault("each job gets its own; give their common part with --set");
  if (!keys_given.insert(key).second) return fault("another --sweep or a --set has this key too; give it once");
  SweepAxis axis{.key = std::string(key), .values = SplitSweptValues(sweep.substr(sweep.find('=') + 1))};
  std::set<std::string_view> seen;
  for (const std::string& value : axis.values) {
    if (value.empty()) return fault("a value is empty; remove the comma, or write null for the default");
    if (!seen.insert(value).second) return fault(absl::StrCat(value, " comes twice; give it once"));
  }
  return axis;
}

bool SuitsLabel(std::string_view value) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._+-", c); };
  return value.size() <= kLongestLabelledValue && std::ranges::all_of(value, plain);
}

std::string_view LastPartOfKey(std::string_view key) { return key.substr(key.rfind('.') + 1); }

}  // namespace

absl::StatusOr<std::vector<SweepPoint>> ExpandSweep(const std::vector<std::string>& sweeps,
                                                    const std::vector<std::string>& sets) {
  std::set<std::string_view> keys_given;
  for (const std::string& set : sets) keys_given.insert(KeyOfAssignment(set));
  std::vector<SweepAxis> axes;
  for (const std::string& sweep : sweeps) {
    ASSIGN_OR_RETURN(axes.emplace_back(), ReadSweepAxis(sweep, keys_given));
  }
  std::vector<SweepPoint> points = {{.sets = sets}};
  for (const SweepAxis& axis : axes) {
    if (points.size() * axis.values.size() > kMaxJobsAtOnce) {
      return absl::InvalidArgumentError(
          absl::StrCat("--sweep makes more than ", kMaxJobsAtOnce, " jobs; submit a part of the grid at a time"));
    }
    const auto ends_alike = [&](const SweepAxis& other) { return LastPartOfKey(other.key) == LastPartOfKey(axis.key); };
    const std::string_view name = std::ranges::count_if(axes, ends_alike) > 1 ? axis.key : LastPartOfKey(axis.key);
    const bool by_value = std::ranges::all_of(axis.values, SuitsLabel);
    for (const SweepPoint& before : std::exchange(points, {})) {
      for (size_t i = 0; i < axis.values.size(); ++i) {
        SweepPoint& point = points.emplace_back(before);
        absl::StrAppend(&point.label, point.label.empty() ? "" : ",", name, "=",
                        by_value ? axis.values[i] : absl::StrCat(i + 1));
        point.sets.push_back(absl::StrCat(axis.key, "=", axis.values[i]));
      }
    }
  }
  return points;
}

}  // namespace muster::client
