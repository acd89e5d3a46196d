// The cluster in Prometheus' text format. docs/monitoring.md lists the series.
#pragma once

#include <span>
#include <string>

#include "absl/time/time.h"
#include "muster/v1/client.pb.h"

namespace muster::coordinator {

// Live jobs have, and so have those that ended within the hour, which is long enough for an alert to see a failure.
bool HasOwnSeries(const v1::Job& job, absl::Time now);

// `all` are counted by state. `detailed`, with ranks and incidents, get series of their own. No series is by rank.
std::string PrometheusText(const v1::ListJobsResponse& all, std::span<const v1::Job* const> detailed,
                           const v1::ListNodesResponse& nodes);

}  // namespace muster::coordinator
