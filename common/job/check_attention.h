// The rules that tie a model's keys of attention and of positions to each other.
#pragma once

#include "common/job/keys/diagnostics.h"
#include "muster/v1/job.pb.h"

namespace muster {

// REQUIRES: the model is completed, and its sizes are at least 1.
void CheckAttentionKeys(const v1::ModelSpec& model, Diagnostics* diagnostics);

}  // namespace muster
