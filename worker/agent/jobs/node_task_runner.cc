#include "worker/agent/jobs/node_task_runner.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "spdlog/spdlog.h"
#include "worker/agent/process/confinement.h"
#include "worker/agent/storage/metrics_file.h"
#include "worker/agent/storage/object_files.h"

namespace muster::agent {

namespace {

// Between tries of a task that neither failed nor finished, such as following metrics or waiting for a holder.
constexpr Seconds kNodeTaskPeriod{1};
// A disk that is only busy may take this long for a sync.
constexpr Seconds kMinStorageSilence{2};
// Each rollback copies all rows again, and a larger page would only be memory to keep.
constexpr int kRowsInMetricsPage = 1000;
constexpr Seconds kAcknowledgementPoll{0.01};

std::string LaneOf(const NodeTask& task) {
  if (task.has_probe_links()) return absl::StrCat("probe ", task.id());
  return absl::StrCat(task.has_survey() ? NodeTask::kKeepCheckpoints : task.kind_case(), " ", task.output_dir());
}

// The others may rightly spend long in one call, removing a checkpoint or waiting for the coordinator.
bool ExpectsQuickAnswers(const NodeTask& task) {
  return task.has_survey() || task.has_hold_folder() || task.has_check_folder();
}

Seconds PeriodOf(const NodeTask& task) {
  if (task.has_hold_folder() || task.has_keep_checkpoints()) return Seconds(storage::RenewalSeconds(task));
  // Two jobs that apply for one folder at the same moment must not keep doing so.
  return task.has_survey() ? kNodeTaskPeriod * absl::Uniform(absl::BitGen(), 0.25, 0.75) : kNodeTaskPeriod;
}

std::optional<v1::GenerationId> OwnGeneration(const v1::NodeDirective& directive, const NodeTask& task) {
  for (const v1::JobDirective& job : directive.jobs()) {
    const bool runs_engines = !job.ranks().empty() && job.spec().command().empty();
    if (runs_engines && job.generation().job_id() == task.job_id()) return job.generation();
  }
  return std::nullopt;
}

}  // namespace

struct NodeTaskRunner::Entry {
  const NodeTask task;
  // Set if this node runs engines of the job, and so gets the row of each of that generation's steps.
  const std::optional<v1::GenerationId> own_generation;
  const std::string lane = LaneOf(task);
  std::stop_source unlisted;
  // Guarded by the runner's mutex.
  NodeTaskResult result;
  Clock::time_point next_try;
  // A claim must be renewed again well before it runs out.
  Backoff backoff{Seconds(0.2), task.has_hold_folder() ? PeriodOf(task) : Seconds(10)};
  // Only its lane's thread uses these. The keeper passes from one of a job's tasks to the next in that lane.
  std::optional<storage::MetricsFile> metrics;
  bool sent_earlier_rows = false;
  storage::ClaimAttempt attempt;
  std::shared_ptr<std::optional<storage::CheckpointKeeper>> keeper =
      std::make_shared<std::optional<storage::CheckpointKeeper>>();
  // It was a HoldFolder, and no other has taken its place.
  bool idle = false;
};

NodeTaskRunner::NodeTaskRunner(std::string node, storage::FileSystem& files, CoordinatorLink& link, PeerClient& peers,
                               RowQueue& rows)
    : node_(std::move(node)), files_(files), link_(link), peers_(peers), rows_(rows) {}

NodeTaskRunner::~NodeTaskRunner() { Follow({}); }

void NodeTaskRunner::Follow(const v1::NodeDirective& directive) {
  const absl::MutexLock lock(mutex_);
  // By job and lane. There is at most one task in each.
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Entry>> before;
  for (std::shared_ptr<Entry>& entry : std::exchange(listed_, {})) before[{entry->task.job_id(), entry->lane}] = entry;
  for (const NodeTask& task : directive.chores()) {
    const auto known = before.extract({task.job_id(), LaneOf(task)});
    const bool same = known && known.mapped()->task.id() == task.id();
    Entry& entry =
        *listed_.emplace_back(same ? known.mapped() : std::make_shared<Entry>(task, OwnGeneration(directive, task)));
    if (known && !same) {
      known.mapped()->unlisted.request_stop();
      if (!task.has_survey()) entry.keeper = known.mapped()->keeper;
    }
    if (entry.result.done() || lanes_.contains(entry.lane)) continue;
    lanes_.emplace(entry.lane, Lane{tasks_.Start(std::bind_front(&NodeTaskRunner::RunLane, this, entry.lane))});
  }
  for (const auto& [place, entry] : before) {
    entry->unlisted.request_stop();
    if (!entry->task.has_hold_folder() || entry->result.done()) continue;
    // So that the next job need not wait for the whole lease. If this one goes on from another node, that renews it.
    const Task shorten = tasks_.Start([this, task = entry->task](const std::stop_token&) {
      Entry last{.task = task, .idle = true};
      Try(last).IgnoreError();
    });
  }
  ++changes_;
  changed_.notify_all();
}

void NodeTaskRunner::HoldOnlyFor(std::optional<std::set<std::string>> jobs) {
  const absl::MutexLock lock(mutex_);
  may_hold_ = std::move(jobs);
}

void NodeTaskRunner::FlushMetrics(const std::string& job_id) {
  const absl::MutexLock lock(mutex_);
  for (const auto& entry : listed_) {
    if (entry->task.has_copy_metrics() && entry->task.job_id() == job_id) entry->next_try = Clock::now();
  }
  ++changes_;
  changed_.notify_all();
}

bool NodeTaskRunner::MayHold(const NodeTask& task) const {
  const absl::MutexLock lock(mutex_);
  return !may_hold_ || may_hold_->contains(task.job_id());
}

std::vector<NodeTaskResult> NodeTaskRunner::Results() const {
  const absl::MutexLock lock(mutex_);
  std::vector<NodeTaskResult> results;
  for (const auto& entry : listed_) {
    NodeTaskResult result = entry->result;
    const Seconds patience = std::max(Seconds(entry->task.timeout_seconds() / 2), kMinStorageSilence);
    const auto lane = lanes_.find(entry->lane);
    if (!result.done() && ExpectsQuickAnswers(entry->task) && lane != lanes_.end() &&
        Clock::now() - lane->second.waiting_since.value_or(Clock::now()) > patience) {
      result.set_id(entry->task.id());
      result.set_fault(v1::FOLDER_FAULT_SILENT);
      result.set_error(absl::StrCat("the storage under ", entry->task.output_dir(), " does not answer"));
    }
    if (!result.id().empty()) results.push_back(std::move(result));
  }
  return results;
}

bool NodeTaskRunner::empty() const {
  const absl::MutexLock lock(mutex_);
  return listed_.empty();
}

std::shared_ptr<NodeTaskRunner::Entry> NodeTaskRunner::NextOf(const std::string& lane) const {
  std::shared_ptr<Entry> next;
  for (const auto& entry : listed_) {
    if (entry->lane != lane || entry->result.done()) continue;
    if (next == nullptr || entry->next_try < next->next_try) next = entry;
  }
  return next;
}

void NodeTaskRunner::NoteWaiting(const std::string& lane, bool waiting) {
  const absl::MutexLock lock(mutex_);
  lanes_.at(lane).waiting_since = waiting ? std::optional(Clock::now()) : std::nullopt;
}

void NodeTaskRunner::RunLane(const std::string& lane, const std::stop_token& stop) {
  UniqueLock lock(mutex_);
  while (std::shared_ptr<Entry> entry = NextOf(lane)) {
    const int64_t seen = changes_;
    const bool due = !changed_.wait_until(lock, stop, entry->next_try,
                                          [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return changes_ != seen; });
    lock.unlock();
    if (due) {
      NoteWaiting(lane, true);
      Record(*entry, Try(*entry));
      NoteWaiting(lane, false);
    }
    // Outside the lock, since closing an unlisted task's file may wait for storage.
    entry.reset();
    lock.lock();
  }
  lanes_.erase(lane);
}

void NodeTaskRunner::Record(Entry& entry, const storage::NodeTaskOutcome& outcome) {
  if (entry.unlisted.stop_requested()) return;
  NodeTaskResult result = outcome.value_or(NodeTaskResult());
  result.set_id(entry.task.id());
  if (!outcome.ok()) result.set_error(outcome.status().message());
  const absl::MutexLock lock(mutex_);
  if (!result.error().empty() && entry.result.error().empty()) {
    spdlog::error("job {}: {}", entry.task.job_id(), result.error());
  }
  // The first word that all is well can wait for the next heartbeat.
  entry.result.set_id(result.id());
  if (result.SerializeAsString() != entry.result.SerializeAsString()) link_.ReportWithin(Seconds(0));
  entry.result = std::move(result);
  if (outcome.ok()) entry.backoff.Reset();
  entry.next_try = After(outcome.ok() ? PeriodOf(entry.task) : entry.backoff.Next());
}

storage::CheckpointKeeper& NodeTaskRunner::KeeperOf(storage::FileSystem& files, Entry& entry) {
  std::optional<storage::CheckpointKeeper>& keeper = *entry.keeper;
  if (!keeper) keeper.emplace(files, entry.task.output_dir(), [this, lane = entry.lane] { NoteWaiting(lane, true); });
  return *keeper;
}

storage::NodeTaskOutcome NodeTaskRunner::Try(Entry& entry) {
  const NodeTask& task = entry.task;
  const auto rights = OwnerRights::Take(task.owner(), task.output_dir());
  if (absl::IsInvalidArgument(rights.status())) return storage::NodeTaskDone(rights.status().message());
  RETURN_IF_ERROR(rights.status());
  const std::filesystem::path output_dir = task.output_dir();
  if (const absl::Status named = storage::CheckOutputDirName(output_dir); !named.ok() && !task.has_probe_links()) {
    return storage::NodeTaskDone(named.message());
  }
  storage::FileSystem& files = task.has_probe_links() ? files_ : storage::FilesAt(output_dir, files_);
  switch (task.kind_case()) {
    case NodeTask::kSurvey:
      return storage::Survey(files, task, node_, entry.attempt, KeeperOf(files, entry));
    case NodeTask::kHoldFolder:
      return MayHold(task) ? storage::HoldFolder(files, task, node_, entry.idle) : NodeTaskResult();
    case NodeTask::kCheckFolder:
      return storage::CheckFolder(files, task);
    case NodeTask::kKeepCheckpoints:
      return storage::KeepCheckpoints(files, task, KeeperOf(files, entry),
                                      [&](const NodeTaskResult& listing) { Record(entry, listing); });
    case NodeTask::kCopyMetrics:
      return CopyMetrics(files, entry);
    case NodeTask::kProbeLinks: {
      const v1::ProbeLinks& probe = task.probe_links();
      const std::vector<std::string> unreachable =
          peers_.FindUnreachable({probe.addresses().begin(), probe.addresses().end()}, Seconds(probe.timeout_seconds()),
                                 entry.unlisted.get_token());
      NodeTaskResult result = storage::NodeTaskDone();
      result.mutable_unreachable()->Add(unreachable.begin(), unreachable.end());
      return result;
    }
    case NodeTask::KIND_NOT_SET:
      break;
  }
  return absl::UnimplementedError("this worker is older than the coordinator, and does not know the task");
}

storage::NodeTaskOutcome NodeTaskRunner::CopyMetrics(storage::FileSystem& files, Entry& entry) {
  const NodeTask& task = entry.task;
  if (!entry.metrics) entry.metrics.emplace(files, task.output_dir(), task.copy_metrics().keep_through_step());
  // Rows go straight from the node's engines to the file. Only the coordinator knows which earlier ones still count, so
  // it is asked for them when the file is written afresh: at a generation's start, after a gap or an error, and at the
  // end.
  if (task.copy_metrics().follow() && entry.own_generation) {
    const std::optional<int64_t> step = entry.metrics->AppendableAfter();
    if (const auto rows = step ? rows_.Following(*entry.own_generation, *step) : std::nullopt) {
      RETURN_IF_ERROR(entry.metrics->Append(*rows));
      return NodeTaskResult();
    }
  }
  if (!task.folder_id().empty()) {
    RETURN_IF_ERROR(storage::CheckHolder(files, task.output_dir(), task.job_id(), task.folder_id()).status());
  }
  const auto read = [&](int64_t after_step) -> absl::StatusOr<std::vector<v1::StepMetrics>> {
    v1::ListMetricsRequest request;
    request.set_job(task.job_id());
    request.set_after_step(after_step);
    request.set_limit(kRowsInMetricsPage);
    v1::ListMetricsResponse response;
    RETURN_IF_ERROR(link_.Call({.stop = entry.unlisted.get_token()}, [&](auto& stub, auto* context) {
      return stub.ReadMetrics(context, request, &response);
    }));
    return std::vector(response.metrics().begin(), response.metrics().end());
  };
  const auto send = [&](const std::vector<v1::StepMetrics>& rows) {
    const int64_t last = rows_.AddFromFile(task.job_id(), rows);
    link_.ReportWithin(Seconds(0));
    while (rows_.acknowledged() < last) {
      if (!SleepFor(kAcknowledgementPoll, entry.unlisted.get_token())) return absl::CancelledError("the task is over");
    }
    return absl::OkStatus();
  };
  if (!entry.sent_earlier_rows) RETURN_IF_ERROR(entry.metrics->SendEarlierRows(read, send));
  entry.sent_earlier_rows = true;
  RETURN_IF_ERROR(entry.metrics->Update(read));
  if (task.copy_metrics().follow()) return NodeTaskResult();
  entry.metrics.reset();
  return storage::NodeTaskDone();
}

}  // namespace muster::agent
