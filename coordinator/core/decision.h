// What passes between the core and its caller.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/core/history.h"
#include "coordinator/core/records.pb.h"

namespace muster::coordinator {

// Names one Connect call. A later call has a higher number, and 0 is none.
using StreamId = int64_t;

// Refused unless it is above every generation that the job has had.
struct IssueGeneration {
  int64_t number = 0;
};
struct PutCheckpoint {
  CheckpointRecord record;
};
struct ForgetCheckpoint {
  v1::SavePoint point;
};
// Replaces the row of that step.
struct PutRow {
  int64_t generation = 0;
  v1::StepMetrics metrics;
};
// Removes the rows that earlier generations made after the step that this one restored.
struct RollBackRows {
  v1::SavePoint restore;
};
struct PutFiles {
  std::shared_ptr<const v1::JobFiles> files;
};
// Removes the job and all that is stored of it.
struct ForgetJob {};

struct Change {
  std::string job_id;
  std::variant<IssueGeneration, PutCheckpoint, ForgetCheckpoint, PutRow, RollBackRows, IncidentRecord, v1::Event,
               PutFiles, ForgetJob>
      what;
};

// What people elsewhere are told of a job.
struct Notice {
  std::string kind;
  std::string job_id;
  std::string job_name;
  std::string owner;
  int64_t step = 0;
  double time = 0;
  std::string message;
};

// The caller commits the first four, in order and in one transaction, and acts on the rest only if that succeeds.
struct Decision {
  std::vector<std::string> forgotten_nodes;
  std::vector<JobRecord> jobs;
  std::vector<NodeRecord> nodes;
  // In order.
  std::vector<Change> changes;

  // The generation that may use the rendezvous store, for each job where that changed. 0: none.
  std::map<std::string, int64_t> open_generations;
  std::vector<std::pair<StreamId, v1::NodeUpdate>> updates;
  std::vector<std::pair<StreamId, absl::Status>> ended_streams;
  std::vector<Notice> notices;
  // For the coordinator's own log.
  std::vector<std::string> notes;
  // What the core was about to do against its own rules, and did not. Tests fail on any.
  std::vector<std::string> bugs;

  bool HasWrites() const { return !forgotten_nodes.empty() || !jobs.empty() || !nodes.empty() || !changes.empty(); }
};

struct StoredJob {
  JobRecord record;
  std::vector<CheckpointRecord> checkpoints;
  // StoredState leaves them empty for a completed job.
  StepRuns rows;
  v1::StepMetrics last_row;
};

// Reads what the store has committed of one job. Finding its `rows` takes time for each, so it may be left out.
using JobReader = std::function<absl::StatusOr<StoredJob>(const std::string& id, bool with_rows)>;

// All that a core starts from.
struct StoredState {
  std::vector<StoredJob> jobs;
  std::vector<NodeRecord> nodes;
};

}  // namespace muster::coordinator
