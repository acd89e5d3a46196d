// Runs `muster selftest --quick` when the coordinator suspects the node. Only the event loop's thread uses it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "muster/v1/node.pb.h"
#include "worker/agent/jobs/hosted_job.h"
#include "worker/agent/process/child_process.h"

namespace muster::agent {

class NodeSelftest {
 public:
  explicit NodeSelftest(const NodeFacilities& node) : node_(node) {}

  // An order with the id 0 ends the test.
  void Follow(const v1::SelftestOrder& order);
  void Tick();
  const std::optional<v1::SelftestOutcome>& outcome() const { return outcome_; }

 private:
  void Conclude(const std::string& failure);

  const NodeFacilities& node_;
  int64_t id_ = 0;
  std::unique_ptr<ChildProcess> child_;
  std::string output_;
  std::optional<v1::SelftestOutcome> outcome_;
};

}  // namespace muster::agent
