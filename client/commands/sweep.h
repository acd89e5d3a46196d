// The jobs that `submit --sweep` makes of one.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace muster::client {

struct SweepPoint {
  // Such as "lr=1e-5,rank=8". It suits a job's name and a folder's.
  std::string label;
  // KEY=VALUE, as --set takes them.
  std::vector<std::string> sets;
};

// Every combination of the KEY=VALUE,VALUE... of `sweeps`, after `sets`. The last key changes fastest. A comma inside
// brackets or quotes parts nothing.
absl::StatusOr<std::vector<SweepPoint>> ExpandSweep(const std::vector<std::string>& sweeps,
                                                    const std::vector<std::string>& sets);

}  // namespace muster::client
