// Gives a job the tokenizer and the chat format that belong to the weights or the run that it starts from.
#pragma once

#include "common/formats/remote.h"
#include "common/formats/weights_folder.h"
#include "common/job/parsed_job.h"

namespace muster {

// Fills an unset data.tokenizer from the folder. With that tokenizer come its added, start and end tokens, and its chat
// format unless the job names one.
void InheritTokenizer(const WeightsFolder& folder, v1::DataSpec* data, Diagnostics* diagnostics);

// For a job that continues or forks the run of a local `checkpoint`, before its remote inputs are mirrored. Where
// data.tokenizer or data.chat.jinja no longer holds what that run began with, it names the run's own copy instead.
// Returns those keys as the run has them. Put them back into a continuation once it is resolved, since its ranks find
// the copy by themselves.
v1::DataSpec StandInRunAssets(const std::string& checkpoint, bool continues, ParsedJob* job, MirrorFetcher fetch);

}  // namespace muster
