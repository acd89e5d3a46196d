// Where a rank stands in a job's layout.
#pragma once

#include "common/model/layout.h"
#include "muster/v1/job.pb.h"

namespace muster {

struct RankPlace {
  int stage = 0;
  int dp = 0;
  int tp = 0;
  int cp = 0;
  // Among the data and context ranks together.
  int replica = 0;
};

inline Layout MeshOf(const v1::ParallelSpec& spec) {
  return {.data = spec.data(), .tensor = spec.tensor(), .pipeline = spec.pipeline(), .context = spec.context()};
}

// Also of a layout that has not been checked.
inline int64_t RanksPerDataRank(const v1::ParallelSpec& spec) {
  return int64_t{spec.tensor()} * spec.context() * spec.pipeline();
}

inline int WorldSize(const v1::ParallelSpec& spec) { return MeshOf(spec).world_size(); }

inline RankPlace PlaceOf(const v1::ParallelSpec& spec, int rank) {
  const Layout mesh = MeshOf(spec);
  const int dp = mesh.IndexOf(Axis::kData, rank), cp = mesh.IndexOf(Axis::kContext, rank);
  return {mesh.IndexOf(Axis::kPipeline, rank), dp, mesh.IndexOf(Axis::kTensor, rank), cp, dp * mesh.context + cp};
}

}  // namespace muster
