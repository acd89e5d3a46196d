// The variables that ranks get. Later ones win: the worker's own less its credentials, Muster's defaults, the job's,
// and those that say which rank this is.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/host/slots.h"

namespace muster::agent {

using Variables = std::map<std::string, std::string>;

Variables OwnVariables();
// Those that, to judge by name and value, neither hold a credential nor say where one is.
Variables WithoutCredentials(Variables variables, std::string_view token);

// Where `hf auth login` has put tokens for a process with these variables. Only files that exist.
std::vector<std::filesystem::path> HubLoginFiles(const Variables& variables);

// What is the same for all jobs on a node.
struct NodeEnvironment {
  Variables own;
  std::string token;
  // What every child starts with.
  Variables inherited;
  // The advertised host, and its interface if it has one.
  std::string host;
  std::string interface;
};

// What is the same for all of a job's ranks on a node.
struct JobEnvironment {
  // The address that collectives listen on.
  std::string host;
  // On top of what is inherited.
  Variables added;
  // For each rank's log.
  std::vector<std::string> remarks;
  v1::Confinement confinement;
};

absl::StatusOr<JobEnvironment> MakeJobEnvironment(const NodeEnvironment& node, const v1::JobDirective& directive);

// What the nodes of a `command` job agree on before it starts.
struct Meeting {
  std::string master_host;
  int master_port = 0;
  // Nodes are numbered in the order of their lowest ranks.
  int node_rank = 0;
  int nodes = 0;
};

// The whole environment of the program on `slot`.
absl::StatusOr<Variables> ProgramVariables(const NodeEnvironment& node, const JobEnvironment& job,
                                           const v1::JobDirective& directive, const SlotPlan& plan, int slot,
                                           const Meeting& meeting);

}  // namespace muster::agent
