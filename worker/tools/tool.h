// `muster-engine tool`: the commands that need tensors but no cluster. tool.proto describes the exchange.
#pragma once

#include <memory>

#include "muster/v1/tool.pb.h"

namespace muster {

class Trainer;

// Returns the exit status.
int ServeAsTool();

// These throw. FatalError means that the request is at fault.
v1::VerifyResult Verify(const v1::VerifyRequest& request);
v1::EvalResult Evaluate(const v1::EvalRequest& request);
v1::GenerateResult Generate(const v1::GenerateRequest& request);

// The weights of `spec.model().from()` on one rank, on a GPU if there is one.
std::unique_ptr<Trainer> LoadForInference(const v1::JobSpec& spec);

}  // namespace muster
