// From the sections of a resolved job to the plain structs of common/model.
#pragma once

#include "common/model/architecture.h"
#include "common/model/layout.h"
#include "muster/v1/job.pb.h"

namespace muster {

Architecture ToArchitecture(const v1::ModelSpec& spec);
// How much YaRN lengthens queries and keys when it stretches by `factor`.
double YarnMagnitude(double factor, double mscale);

// Throws std::invalid_argument if the spec names no schedule.
Layout ToLayout(const v1::ParallelSpec& spec);
RecomputeMode ToRecomputeMode(v1::Recompute recompute);

// The stages on each pipeline rank.
int VirtualStages(const v1::ParallelSpec& layout);

}  // namespace muster
