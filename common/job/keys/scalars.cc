#include "common/job/keys/scalars.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/free_form.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/job/keys/keys.h"
#include "muster/v1/job.pb.h"

namespace muster {
namespace {

using google::protobuf::FieldDescriptor;

std::string FoldSpelling(std::string_view text) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)), {{"-", "_"}});
}

absl::Status BadValue(std::string_view text, std::string_view complaint) {
  return absl::InvalidArgumentError(absl::StrCat(Quoted(text), " ", complaint));
}

template <typename Narrow, typename Wide>
absl::StatusOr<FieldValue> ParseInteger(std::string_view text) {
  Narrow integer = 0;
  if (absl::SimpleAtoi(absl::StrReplaceAll(text, {{"_", ""}}), &integer)) return Wide{integer};
  ASSIGN_OR_RETURN(const double number, ParseNumber(text));
  if (number != std::trunc(number)) return BadValue(text, "is not a whole number; round it");
  if (text.ends_with(".000") && number != 0) return BadValue(text, "could be units or thousands; drop the point");
  // A double holds every integer up to here.
  constexpr double kExactLimit = 0x1p53;
  constexpr auto kLargest = std::numeric_limits<Narrow>::max();
  if (number < 0 && !std::numeric_limits<Narrow>::is_signed) return BadValue(text, "is negative; use 0 or more");
  if (std::abs(number) > std::min(kExactLimit, static_cast<double>(kLargest))) {
    return BadValue(text, absl::StrCat("is out of range; give at most ", kLargest, ", in plain digits"));
  }
  return static_cast<Wide>(number);
}

absl::StatusOr<FieldValue> ParseUnchecked(const FieldDescriptor& field, std::string_view text) {
  const std::string word = FoldSpelling(text);
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return ParseInteger<int32_t, int64_t>(text);
    case FieldDescriptor::CPPTYPE_INT64:
      return ParseInteger<int64_t, int64_t>(text);
    case FieldDescriptor::CPPTYPE_UINT32:
      return ParseInteger<uint32_t, uint64_t>(text);
    case FieldDescriptor::CPPTYPE_UINT64:
      return ParseInteger<uint64_t, uint64_t>(text);
    case FieldDescriptor::CPPTYPE_FLOAT:
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return ParseNumber(text);
    case FieldDescriptor::CPPTYPE_BOOL:
      if (const std::optional<bool> flag = ParseFlag(text)) return *flag;
      return BadValue(text, "is not a flag; use true or false");
    case FieldDescriptor::CPPTYPE_ENUM:
      if (const auto* value = FindEnumValue(*field.enum_type(), word); value != nullptr && !word.empty()) {
        return int64_t{value->number()};
      }
      return BadValue(text, absl::StrCat("is not a choice; use ", EnumChoices(field)));
    default:
      return std::string(text);
  }
}

struct KnownKey {
  std::string section;
  std::string name;
};

void ListKnownKeys(const google::protobuf::Descriptor& type, const std::string& section, std::vector<KnownKey>* keys) {
  for (const FieldDescriptor* field : FieldsOf(type)) {
    keys->push_back({section, std::string(field->name())});
    if (field->message_type() == nullptr || field->is_map() || IsFreeForm(*field)) continue;
    ListKnownKeys(*field->message_type(), SubKey(section, field->name()), keys);
  }
}

}  // namespace

absl::StatusOr<double> ParseNumber(std::string_view text) {
  double number = 0;
  if (absl::SimpleAtod(absl::StrReplaceAll(text, {{"_", ""}}), &number)) return number;
  return BadValue(text, "is not a number; write one such as 200, 1_000, 0.5 or 1e-3, with no unit or comma");
}

absl::StatusOr<int64_t> ParseWholeNumber(std::string_view text) {
  ASSIGN_OR_RETURN(const FieldValue value, (ParseInteger<int64_t, int64_t>(text)));
  return std::get<int64_t>(value);
}

std::optional<bool> ParseFlag(std::string_view text) {
  const std::string word = FoldSpelling(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

absl::StatusOr<FieldValue> ParseValue(const FieldDescriptor& field, std::string_view text) {
  if (field.is_repeated() && field.cpp_type() != FieldDescriptor::CPPTYPE_STRING && absl::StrContains(text, ',')) {
    return BadValue(text, "is not a number; write a list as [1, 2]");
  }
  ASSIGN_OR_RETURN(FieldValue value, ParseUnchecked(field, text));
  if (const auto fault = ValueFault(field, value)) return absl::InvalidArgumentError(*fault);
  return value;
}

int SpellingDistance(std::string_view a, std::string_view b) {
  std::vector cost(a.size() + 1, std::vector<int>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = static_cast<int>(i + j);
        continue;
      }
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost[a.size()][b.size()];
}

std::optional<std::string> NearestKey(std::string_view section, std::string_view name) {
  constexpr size_t kLongestWorthComparing = 64;
  if (name.size() > kLongestWorthComparing) return std::nullopt;
  std::vector<KnownKey> known;
  ListKnownKeys(*v1::JobSpec::descriptor(), "", &known);
  const std::string typed = FoldSpelling(name);
  const int allowed = std::max<int>(1, typed.size() / 3);
  const auto distance_to = [&](std::string_view key) {
    return std::abs(std::ssize(key) - std::ssize(typed)) > allowed ? allowed + 1 : SpellingDistance(typed, key);
  };
  std::optional<std::string> nearest;
  double least = std::numeric_limits<double>::infinity();
  for (const KnownKey& key : known) {
    const bool here = key.section == section.substr(0, section.find('['));
    double cost = std::min(distance_to(key.name), distance_to(SubKey(key.section, key.name)));
    if (cost > allowed) {
      // Other trainers' longer names, such as num_layers or hidden_size. The longest match is best.
      if (!here || !absl::StrContains("_" + typed + "_", "_" + key.name + "_")) continue;
      cost = allowed + 1 + 1.0 / key.name.size();
    }
    // One slip of the finger is likelier than the wrong section, and two are not.
    if (!here) cost += 1.5;
    if (cost < least) {
      least = cost;
      nearest = SubKey(here ? section : key.section, key.name);
    }
  }
  return nearest;
}

}  // namespace muster
