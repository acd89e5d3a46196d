// `muster-engine tool`: the commands that need tensors but no cluster. tool.proto describes the exchange.
#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "muster/v1/tool.pb.h"
#include "worker/engine/data/dataset.h"

namespace muster {

class Trainer;

// Returns the exit status.
int ServeAsTool();

// These throw. FatalError means that the request is at fault.
v1::VerifyResult Verify(const v1::VerifyRequest& request);
v1::EvalResult Evaluate(const v1::EvalRequest& request);
v1::GenerateResult Generate(const v1::GenerateRequest& request);
v1::CheckKernelsResult CheckKernels(const v1::CheckKernelsRequest& request);
v1::TimeStepsResult TimeSteps(const v1::TimeStepsRequest& request);
v1::Speeds Calibrate(const v1::CalibrateRequest& request);

PrepareOptions LocalCache();
// For one rank: the first GPU if there is one, unless a CPU is asked for.
c10::Device LocalDevice(v1::Device asked);

// The weights of `spec.model().from()` on one rank, on a GPU if there is one.
std::unique_ptr<Trainer> LoadForInference(v1::JobSpec spec);

}  // namespace muster
