// Completes the `model` section from `from`, `preset` and the family.
#pragma once

#include <cstdint>

#include "common/job/keys/diagnostics.h"
#include "muster/v1/job.pb.h"

namespace muster {

// First of two passes. Fills unset keys of `spec->model` from `from` and `preset`. Pins `from` to one checkpoint when
// it names an output_dir, and gives an unset data.tokenizer the one that comes with those weights.
void ApplyModelSource(v1::JobSpec* spec, Diagnostics* diagnostics);

// Second pass, once the data is resolved. Sets every key that is left, apart from those whose absence has a meaning.
// Checks that `from` holds each tensor in the right shape. An unset `vocab` is that of `from`, or the tokenizer's size
// if that is larger.
void CompleteModel(int tokenizer_size, int seq_len, v1::ModelSpec* model, Diagnostics* diagnostics);

// Checks the sizes of a completed model against each other. Touches no file.
void CheckModel(const v1::ModelSpec& model, Diagnostics* diagnostics);

// Trained elements of a completed model.
int64_t CountParameters(const v1::ModelSpec& model);

}  // namespace muster
