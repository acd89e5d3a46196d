// Resolves and checks `lora`, `model.freeze` and `model.base`.
#pragma once

#include "common/job/keys/diagnostics.h"
#include "muster/v1/job.pb.h"

namespace muster {

// Before model.from is read. If that holds only what trained, an unset model.base becomes where it found the rest,
// which may be a URL.
void FindBase(v1::ModelSpec* model, Diagnostics* diagnostics);

// Once the model is complete. A job with `lora` goes on with the adapter that model.from may hold, and takes its keys.
void ResolveLora(int tokenizer_size, v1::JobSpec* spec, Diagnostics* diagnostics);

// Of a job whose model passed its checks. Touches no file.
void CheckTuning(const v1::JobSpec& spec, Diagnostics* diagnostics);

}  // namespace muster
