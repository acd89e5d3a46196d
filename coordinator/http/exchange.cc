#include "coordinator/http/exchange.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace muster::coordinator {

std::string HttpQuery::Text(std::string_view name, std::string_view otherwise) const {
  const auto found = parameters_.find(name);
  return found == parameters_.end() ? std::string(otherwise) : found->second;
}

absl::StatusOr<int64_t> HttpQuery::Number(std::string_view name, int64_t otherwise, int64_t least, int64_t most) const {
  if (!Has(name)) return otherwise;
  const std::string text = Text(name);
  int64_t number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= least && number <= most) return number;
  return absl::InvalidArgumentError(absl::StrCat(name, " is \"", text, "\"; it must be a whole number from ", least,
                                                 most == kNoLimit ? " up" : absl::StrCat(" to ", most)));
}

absl::StatusOr<bool> HttpQuery::Switch(std::string_view name, bool otherwise) const {
  if (!Has(name)) return otherwise;
  const std::string text = Text(name);
  if (text == "true" || text == "false") return text == "true";
  return absl::InvalidArgumentError(absl::StrCat(name, " is \"", text, "\"; it must be true or false"));
}

}  // namespace muster::coordinator
