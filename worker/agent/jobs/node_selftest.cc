#include "worker/agent/jobs/node_selftest.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/fault_point.h"
#include "common/base/text_file.h"
#include "common/host/installation.h"
#include "spdlog/spdlog.h"

namespace muster::agent {
namespace {

// For each check. A node is not kept out for being busy.
constexpr const char* kSelftestSeconds = "600";
constexpr size_t kSelftestOutputKept = 2000;

}  // namespace

void NodeSelftest::Follow(const v1::SelftestOrder& order) {
  if (std::exchange(id_, order.id()) == order.id()) return;
  child_.reset();
  output_.clear();
  outcome_.reset();
  if (id_ == 0) return;
  if (FaultPoint("selftest")) return Conclude("a planted failure");
  spdlog::warn("this node is suspected of computing wrongly, and tests itself");
  Variables variables = node_.environment.inherited;
  const bool on_gpu = node_.plan.device == v1::DEVICE_CUDA;
  if (on_gpu) variables["CUDA_VISIBLE_DEVICES"] = node_.plan.slots[order.slot() % node_.plan.slots.size()].gpu_name;
  auto started = ChildProcess::Start({SiblingProgram("muster").string(), "selftest", "--quick", "--device",
                                      on_gpu ? "cuda" : "cpu", "--timeout", kSelftestSeconds},
                                     AsAssignments(variables));
  if (!started.ok()) return Conclude(std::string(started.status().message()));
  child_ = *std::move(started);
}

void NodeSelftest::Tick() {
  if (child_ == nullptr) return;
  const std::optional<int> ending = child_->Reap();
  child_->KeepEndOfOutput(kSelftestOutputKept, output_);
  if (!ending) return;
  child_.reset();
  const std::string said = RepairUtf8(absl::StripAsciiWhitespace(output_));
  if (*ending != 0) spdlog::error("{}", said);
  Conclude(*ending == 0 ? "" : absl::StrCat("it ", DescribeExit(*ending), ": ", said.substr(said.rfind('\n') + 1)));
}

void NodeSelftest::Conclude(const std::string& failure) {
  spdlog::info("the selftest {}{}", failure.empty() ? "passed" : "failed: ", failure);
  outcome_.emplace().set_id(id_);
  outcome_->set_failure(failure);
  node_.link.ReportWithin(Seconds(0));
}

}  // namespace muster::agent
