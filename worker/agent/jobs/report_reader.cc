#include "worker/agent/jobs/report_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/formats/step_values.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/struct.pb.h"

namespace muster::agent {

namespace {

// A write of this much to a pipe is never mixed with another process's.
constexpr size_t kLongestReport = 4096;
constexpr double kReportBurst = 5000;
constexpr double kReportsPerSecond = 500;
constexpr double kReportWarningBurst = 10;
constexpr double kReportWarningsPerSecond = 1.0 / 60;
constexpr size_t kQuotedReportBytes = 120;
// Whole numbers up to here are exact in a double.
constexpr double kLargestReportedCount = 9007199254740992.0;
constexpr double kUnreported = std::numeric_limits<double>::quiet_NaN();

constexpr std::array<std::string_view, 3> kNonFiniteWords = {"NaN", "Infinity", "-Infinity"};
constexpr std::array<std::string_view, 3> kReportedCounts = {"step", "total_steps", "tokens"};
constexpr std::array<std::string_view, 4> kReportedMeasures = {"loss", "loss_scale", "grad_norm", "lr"};

// Python writes these words bare, which JSON does not allow.
std::string QuoteNonFiniteWords(std::string_view json) {
  std::string quoted;
  for (bool in_string = false; !json.empty();) {
    const auto word = std::ranges::find_if(kNonFiniteWords, [&](auto known) { return json.starts_with(known); });
    const bool bare = !in_string && word != kNonFiniteWords.end();
    const std::string_view piece = json.substr(0, bare ? word->size() : json.front() == '\\' ? 2 : 1);
    absl::StrAppend(&quoted, bare ? "\"" : "", piece, bare ? "\"" : "");
    in_string ^= piece == "\"";
    json.remove_prefix(piece.size());
  }
  return quoted;
}

std::optional<double> AsReportedNumber(const google::protobuf::Value& value) {
  if (value.has_number_value()) return value.number_value();
  if (value.has_null_value()) return kUnreported;
  double number = 0;
  if (std::ranges::count(kNonFiniteWords, value.string_value()) > 0 &&
      absl::SimpleAtod(value.string_value(), &number)) {
    return number;
  }
  return std::nullopt;
}

struct ReportLine {
  double ValueOr(const std::string& key, double absent) const { return values.contains(key) ? values.at(key) : absent; }

  std::map<std::string, double> values;
  // The other keys that have numbers, and one that cannot be kept.
  std::map<std::string, double> further;
  std::optional<std::string> unknown_key;
};

bool CanNameValue(const std::string& key) {
  const auto* field = v1::StepMetrics::descriptor()->FindFieldByName(key);
  return IsExtraName(key) && (field == nullptr || field->has_presence());
}

absl::StatusOr<ReportLine> ParseReportLine(std::string_view text) {
  if (text.size() >= kLongestReport) {
    return absl::InvalidArgumentError(absl::StrCat("it is longer than ", kLongestReport, " bytes"));
  }
  google::protobuf::Struct object;
  if (!google::protobuf::json::JsonStringToMessage(QuoteNonFiniteWords(text), &object).ok()) {
    return absl::InvalidArgumentError("it is not one JSON object");
  }
  ReportLine line;
  for (const auto& [key, value] : object.fields()) {
    const bool is_count = std::ranges::count(kReportedCounts, key) > 0;
    if (!is_count && std::ranges::count(kReportedMeasures, key) == 0) {
      const std::optional<double> number = AsReportedNumber(value);
      if (number && CanNameValue(key)) {
        line.further[key] = *number;
      } else {
        line.unknown_key = key;
      }
      continue;
    }
    const std::optional<double> number = AsReportedNumber(value);
    if (!number ||
        (is_count && !(*number >= 0 && *number <= kLargestReportedCount && *number == std::floor(*number)))) {
      return absl::InvalidArgumentError(
          absl::StrCat("\"", key, "\" must be a ", is_count ? "whole number, 0 or more" : "number"));
    }
    line.values[key] = *number;
  }
  if (!line.values.contains("step")) return absl::InvalidArgumentError("it has no \"step\"");
  return line;
}

std::string ReportExcerpt(std::string_view text) {
  return absl::StrCat(absl::CHexEscape(text.substr(0, kQuotedReportBytes)),
                      text.size() > kQuotedReportBytes ? "..." : "");
}

}  // namespace

bool RateLimit::Allows(Seconds now) {
  left_ = std::min(burst_, left_ + (now - std::exchange(counted_, now)).count() * per_second_);
  if (left_ < 1) return false;
  --left_;
  return true;
}

ReportReader::ReportReader(Handlers handlers)
    : handlers_(std::move(handlers)),
      line_limit_(kReportBurst, kReportsPerSecond),
      warning_limit_(kReportWarningBurst, kReportWarningsPerSecond) {}

void ReportReader::Add(std::string_view bytes, Seconds now) {
  for (const char byte : bytes) {
    if (byte == '\n') {
      EndLine(now);
    } else if (open_line_.size() < kLongestReport) {
      open_line_.push_back(byte);
    }
  }
}

void ReportReader::EndLine(Seconds now) {
  std::string line = std::exchange(open_line_, "");
  if (absl::StripAsciiWhitespace(line).empty()) return;
  if (held_line_ && !std::exchange(said_too_fast_, true)) {
    handlers_.on_warning(absl::StrCat("reports come faster than ", kReportsPerSecond, " a second; some are skipped"));
  }
  held_line_ = std::move(line);
  Tick(now);
}

void ReportReader::Tick(Seconds now) {
  if (held_line_ && line_limit_.Allows(now)) ReadHeldLine(now);
}

void ReportReader::Finish(Seconds now) {
  EndLine(now);
  if (held_line_) ReadHeldLine(now);
}

void ReportReader::ReadHeldLine(Seconds now) {
  const std::string line = *std::exchange(held_line_, std::nullopt);
  if (const absl::Status status = Read(line, now); !status.ok()) {
    Warn(absl::StrCat("a report is ignored, since ", status.message(), ": ", ReportExcerpt(line)), now);
  }
}

absl::Status ReportReader::Read(std::string_view text, Seconds now) {
  ASSIGN_OR_RETURN(const ReportLine line, ParseReportLine(text));
  if (line.unknown_key && !std::exchange(said_unknown_key_, true)) {
    handlers_.on_warning(absl::StrCat(
        "the key \"", ReportExcerpt(*line.unknown_key),
        "\" of a report is ignored; it needs a number, and a name that Muster does not use, of a letter and up to ",
        kLongestExtraName - 1, " more letters, digits and _-./"));
  }
  ++lines_;
  step_ = line.values.at("step");
  total_steps_ = line.ValueOr("total_steps", total_steps_);
  const bool has_loss = line.values.contains("loss");
  if (step_ == 0 || (!has_loss && line.further.empty())) {
    if (!timed_step_) std::tie(timed_step_, timed_at_) = std::pair(step_, now);
    return absl::OkStatus();
  }
  if (step_ < row_.step()) {
    Warn(absl::StrCat("step ", step_, " is not charted, since it comes after step ", row_.step(),
                      "; count steps from the start of the run, not of the epoch"),
         now);
    return absl::OkStatus();
  }
  const bool is_new = step_ > row_.step(), gains_loss = has_loss && (is_new || !row_.has_loss());
  if (is_new) {
    row_.Clear();
    row_.set_step(step_);
    row_.set_step_seconds((now - timed_at_).count() / std::max<int64_t>(step_ - timed_step_.value_or(step_), 1));
    timed_step_ = step_;
    timed_at_ = now;
  }
  if (is_new || gains_loss) {
    if (has_loss) row_.set_loss(line.values.at("loss"));
    row_.set_loss_scale(line.ValueOr("loss_scale", 1));
    row_.set_grad_norm(line.ValueOr("grad_norm", kUnreported));
    row_.set_lr(line.ValueOr("lr", 0));
    row_.set_tokens(line.ValueOr("tokens", 0));
    if (row_.step_seconds() > 0) row_.set_tokens_per_second(row_.tokens() / row_.step_seconds());
  }
  if (AddFurtherValues(line.further, now) || gains_loss) handlers_.on_row(row_);
  return absl::OkStatus();
}

bool ReportReader::AddFurtherValues(const std::map<std::string, double>& values, Seconds now) {
  bool added = false;
  for (const auto& [name, value] : values) {
    if (const auto* field = v1::StepMetrics::descriptor()->FindFieldByName(name)) {
      if (v1::StepMetrics::GetReflection()->HasField(row_, field)) continue;
      v1::StepMetrics::GetReflection()->SetDouble(&row_, field, value);
      added = true;
    } else if (extra_names_.size() < kMaxExtraNames || extra_names_.contains(name)) {
      extra_names_.insert(name);
      added |= row_.mutable_extra()->insert({name, value}).second;
    } else {
      Warn(absl::StrCat("\"", name, "\" is not kept, since ", kMaxExtraNames, " further names are; report fewer"), now);
    }
  }
  return added;
}

void ReportReader::Warn(std::string_view warning, Seconds now) {
  if (warning_limit_.Allows(now)) handlers_.on_warning(warning);
}

}  // namespace muster::agent
