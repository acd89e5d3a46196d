#include "worker/agent/storage/tensorboard.h"

#include <crc32c/crc32c.h>

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include "common/formats/step_values.h"
#include "google/protobuf/unknown_field_set.h"

namespace muster::storage {
namespace {

// The few fields that are needed of TensorBoard's Event, SessionLog, Summary and Summary.Value.
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kEventSessionLog = 7;
constexpr int kSessionStatus = 1;
constexpr int kSessionStatusStart = 1;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueSimple = 2;

using WireFields = google::protobuf::UnknownFieldSet;

std::string WireBytes(const WireFields& fields) {
  std::string bytes;
  static_cast<void>(fields.SerializeToString(&bytes));
  return bytes;
}

template <typename Number>
std::string LittleEndianBytes(Number number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(number)>>(number);
  return {bytes.begin(), bytes.end()};
}

std::string WithMaskedCrc(const std::string& bytes) {
  constexpr uint32_t kMask = 0xa282ead8;
  return bytes + LittleEndianBytes<uint32_t>(std::rotr(crc32c::Crc32c(bytes), 15) + kMask);
}

// One TFRecord.
std::string EventRecord(double time, int64_t step, int field, std::string_view content) {
  WireFields event;
  event.AddFixed64(kEventWallTime, std::bit_cast<uint64_t>(time));
  event.AddVarint(kEventStep, step);
  event.AddLengthDelimited(field, content);
  const std::string bytes = WireBytes(event);
  return WithMaskedCrc(LittleEndianBytes<uint64_t>(bytes.size())) + WithMaskedCrc(bytes);
}

}  // namespace

std::string FormatEventFileStart(double time) {
  WireFields session;
  session.AddVarint(kSessionStatus, kSessionStatusStart);
  return EventRecord(time, 0, kEventFileVersion, "brain.Event:2") +
         EventRecord(time, 0, kEventSessionLog, WireBytes(session));
}

std::string FormatStepEvent(const v1::StepMetrics& row, double time) {
  WireFields summary;
  const auto add = [&](std::string_view tag, double number) {
    WireFields value;
    value.AddLengthDelimited(kValueTag, tag);
    value.AddFixed32(kValueSimple, std::bit_cast<uint32_t>(static_cast<float>(number)));
    summary.AddLengthDelimited(kSummaryValue, WireBytes(value));
  };
  if (row.has_loss()) add("loss", row.loss());
  if (row.has_eval_loss()) add("eval_loss", row.eval_loss());
  for (const auto& [name, number] : ExtraValues(row)) add(name, number);
  add("loss_scale", row.loss_scale());
  add("grad_norm", row.grad_norm());
  add("lr", row.lr());
  add("tokens_per_second", row.tokens_per_second());
  return EventRecord(time, row.step(), kEventSummary, WireBytes(summary));
}

}  // namespace muster::storage
