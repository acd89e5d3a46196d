// A job's claim on its output_dir, which nodes see that folder, and whether its storage answers.
//
// A node is *blind* to the folder if it has failed to show that it sees it. It gets no rank until it does.
#pragma once

#include <string>
#include <vector>

#include "coordinator/core/state.h"

namespace muster::coordinator {

const FolderAccess& AccessOf(const Job& job, const Node& node);
// Why the node is blind, in words that follow its name. Empty if it is not.
std::string Blindness(const Job& job, const Node& node);
// The node has ranks of the job, and may start none yet.
bool AwaitsFolderCheck(const Job& job, const Node& node);
// Those with ranks that have yet to see the folder, and those that failed to.
NodeSet NodesToCheck(const Job& job);

// A node that lacks a mount finds nothing where a run is, so a new job makes its folder only after others have looked.
bool IsLookingForRun(const State& state, const Job& job);
v1::Survey DescribeSurvey(const State& state, const Job& job);
void FinishSurvey(State& state, Job& job, const NodeTaskResult& result);
// Any result of a survey, a renewal, a keeper or a check. Returns whether that deals with its error.
bool NoteFolderResult(State& state, Job& job, Node& node, const NodeTask& task, const NodeTaskResult& result);
// A rank there could not read a checkpoint.
void DoubtNode(State& state, Job& job, const Node& node, const std::string& error);

// If the node that made a new job's folder may be the one that lacks the mount, lets another make it, once. Returns
// whether the job now waits for that.
bool TryAnotherFolder(State& state, Job& job);
// Makes a folder that was deleted under a job again, if the job has state to save into it.
void RemakeMissingFolder(State& state, Job& job);

// The storage has neither answered nor taken a byte for so long that whatever can end without it should.
bool StorageIsStalled(const State& state, const Job& job);
// About blind nodes, and about shards that make no progress.
std::vector<std::string> FolderWarnings(const State& state, const Job& job);

}  // namespace muster::coordinator
