// Completes and checks the `data` section, without reading the corpus.
#pragma once

#include "common/job/keys/diagnostics.h"
#include "muster/v1/job.pb.h"

namespace muster {

// For a stored job that is to be resolved again: if release 0.1 resolved it, sets the keys that it lacks to what that
// release did, so that it takes no new default.
void WriteOutFirstRelease(v1::DataSpec* data);

// Whether that was done. data.chat.train_on then stays unset, by which IsOfFirstRelease knows the job.
bool KeepsFirstRelease(const v1::DataSpec& data);

// Paths are absolute already, the tokenizer's too. Sets `tokenizer` (to `bytes` or a file), `eod_id`, `bos_id` and the
// chat's format, and checks that each entry matches readable files. Returns the tokenizer's size, or 0 if it cannot be
// read.
int ResolveData(v1::DataSpec* data, Diagnostics* diagnostics);

// Once the model is complete: checks that the tokenizer's ids, and those in token files, lie inside the vocabulary.
void CheckTokenIds(const v1::DataSpec& data, int tokenizer_size, int vocab, Diagnostics* diagnostics);

}  // namespace muster
