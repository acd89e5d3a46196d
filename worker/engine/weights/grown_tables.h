// Weights for a larger vocabulary than they were stored with.
#pragma once

#include <memory>

#include "muster/v1/job.pb.h"
#include "worker/engine/state/source.h"

namespace muster {

// `stored` holds the tensors of `stored_model`, which has at most the vocabulary of `model` and is otherwise the same.
// Each new row of a table is the mean of the old ones, which keeps the new tokens' logits among the others'. It has
// the same bits however `stored` is cut.
std::unique_ptr<Source> GrowTables(std::unique_ptr<Source> stored, const v1::ModelSpec& stored_model,
                                   const v1::ModelSpec& model);

}  // namespace muster
