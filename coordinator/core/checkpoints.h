// What the coordinator knows of a job's checkpoints. Workers commit and prune them, and the output_dir is the truth.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "coordinator/core/state.h"

namespace muster::coordinator {

// Not known to be damaged. Oldest first.
std::vector<v1::Checkpoint> UsableCheckpoints(const Job& job);
// 0 if there is none.
int64_t LastCheckpointStep(const Job& job);
bool IsStartOfAnotherJob(const State& state, const v1::Checkpoint& checkpoint);

void NoteShard(State& state, Job& job, const v1::ShardReport& shard);
void NoteDamage(State& state, Job& job, const v1::DamagedCheckpoint& damaged);
// Lets the next restore judge every checkpoint afresh, since someone may have put the files right.
void ForgetDamage(State& state, Job& job);
// Protects the checkpoint at this step from retention, if the job took it over from an earlier one.
void NoteOrigin(State& state, Job& job, int64_t step);

// Makes the records agree with a survey, or with a keeper's listing.
void AdoptCheckpoints(State& state, Job& job, const NodeTaskResult& listing);
// What the node that keeps the job's checkpoints is to be told, and what it answered.
v1::KeepCheckpoints DescribeKeeping(const State& state, const Job& job);
void NoteKeeping(State& state, Job& job, const v1::KeepCheckpoints& task, const NodeTaskResult& result);

// Adds `last_good_checkpoint`, and the warnings about it and about damage.
void ShowCheckpoints(const Job& job, v1::Job& view);

}  // namespace muster::coordinator
