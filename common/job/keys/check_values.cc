#include "common/job/keys/check_values.h"

#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/field_value.h"
#include "common/base/free_form.h"
#include "common/base/limits.h"
#include "common/formats/remote.h"
#include "common/job/keys/keys.h"
#include "common/job/remote_keys.h"

namespace muster {
namespace {

using absl::StrCat;
using absl::StrFormat;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr size_t kMaxListEntries = kMaxWorldSize;

void CheckSectionValues(const Message& message, const std::string& section, Diagnostics* diagnostics) {
  for (const FieldDescriptor* field : FieldsOf(*message.GetDescriptor())) {
    if (IsFreeForm(*field)) continue;
    const std::string name = SubKey(section, field->name());
    if (const auto fault = LengthFault(CountValues(message, *field))) {
      diagnostics->Add(name, *fault);
      diagnostics->Mute(name);
      continue;
    }
    for (int i = 0; i < CountValues(message, *field); ++i) {
      const std::string key = field->is_repeated() ? ItemKey(name, i) : name;
      if (field->message_type() != nullptr) {
        CheckSectionValues(GetSection(message, *field, i), key, diagnostics);
        continue;
      }
      const FieldValue value = GetValue(message, *field, i);
      const auto* text = std::get_if<std::string>(&value);
      if (const auto fault = ValueFault(*field, value)) {
        diagnostics->Add(key, *fault);
      } else if (text == nullptr || !HoldsPath(*field, *text)) {
        continue;
      } else if (IsRemote(*text)) {
        if (const auto wrong = UrlFault(key, *text)) diagnostics->Add(key, *wrong);
      } else if (!text->starts_with('/')) {
        diagnostics->Add(key, StrCat(FormatValue(*field, value), " is not an absolute path"));
      }
    }
  }
}

}  // namespace

void CheckFieldValues(const v1::JobSpec& spec, Diagnostics* diagnostics) { CheckSectionValues(spec, "", diagnostics); }
void CheckFieldValues(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  CheckSectionValues(model, "model", diagnostics);
}

std::optional<std::string> LengthFault(size_t entries) {
  if (entries <= kMaxListEntries) return std::nullopt;
  return StrFormat("has %d entries, and the limit is %d; name many files by their folder or a glob", entries,
                   kMaxListEntries);
}

}  // namespace muster
