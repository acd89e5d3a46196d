#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/coordinator/model/machines.h"

namespace muster::coordinator::model {
namespace {

void Assign(Worker& worker, const v1::JobDirective& job, const v1::RankAssignment& assignment, Engine& engine) {
  engine.job = job.generation().job_id();
  if (job.awaits_folder() && !engine.report.has_generation()) return;
  if (std::ranges::count(job.kill_pids(), engine.report.pid()) > 0) engine.dead = true;
  const int64_t generation = job.generation().generation();
  const bool aborted = job.command() == v1::COMMAND_ABORT;
  const bool script = !job.spec().command().empty();
  if (generation > engine.report.generation().generation() && !aborted) {
    if (engine.dead || engine.hung || script) engine = {};
    const int pid = engine.report.pid() != 0 ? engine.report.pid() : ++worker.last_pid;
    engine.report.Clear();
    *engine.report.mutable_generation() = job.generation();
    engine.report.set_rank(assignment.rank());
    engine.report.set_slot(assignment.slot());
    engine.report.set_pid(pid);
    engine.report.set_phase(script ? v1::PHASE_STEPPING : v1::PHASE_CONNECTING);
    engine.job = job.generation().job_id();
    engine.waited = 0;
  }
  if (script && job.command() != v1::COMMAND_RUN && engine.report.phase() == v1::PHASE_STEPPING) {
    engine.report.set_phase(v1::PHASE_STOPPED);
  }
  if (aborted && engine.report.phase() != v1::PHASE_FAILED) engine.report.set_phase(v1::PHASE_ABORTED);
}

}  // namespace

std::string CheckpointPathOf(const std::string& output_dir, const v1::SavePoint& point) {
  return absl::StrCat(output_dir, "/checkpoints/step-", point.step(), "-gen-", point.generation());
}

const v1::JobDirective* Worker::FindJob(const std::string& id) const {
  for (const v1::JobDirective& job : directive.jobs()) {
    if (job.generation().job_id() == id) return &job;
  }
  return nullptr;
}

void Worker::Apply(const v1::NodeUpdate& update) {
  std::erase_if(rows, [&](const v1::StepRow& row) { return row.sequence() <= update.acknowledged_row(); });
  if (!update.has_directive()) return;
  directive = update.directive();
  std::map<int, Engine> before = std::exchange(engines, {});
  for (const v1::JobDirective& job : directive.jobs()) {
    for (const v1::RankAssignment& assignment : job.ranks()) {
      Engine& engine = engines[assignment.slot()];
      if (before[assignment.slot()].job == job.generation().job_id()) engine = std::move(before[assignment.slot()]);
      Assign(*this, job, assignment, engine);
    }
  }
  std::erase_if(snapshots, [&](const v1::HeldSnapshot& snapshot) {
    const v1::JobDirective* job = FindJob(snapshot.job_id());
    return job == nullptr || snapshot.point() < job->keep_snapshots_from();
  });
  std::erase_if(shards, [&](const v1::ShardReport& shard) {
    const v1::JobDirective* job = FindJob(shard.job_id());
    return job == nullptr || shard.point().generation() != job->generation().generation() ||
           shard.point().step() <= job->settled_step() || job->command() == v1::COMMAND_ABORT;
  });
  std::erase_if(results, [&](const auto& entry) {
    return std::ranges::none_of(directive.chores(), [&](const v1::Chore& task) { return task.id() == entry.first; });
  });
}

v1::NodeReport Worker::Report() {
  v1::NodeReport report;
  *report.mutable_info() = info;
  report.set_sequence(++last_report);
  report.set_leaving(leaving);
  *report.mutable_selftest() = selftest;
  for (const auto& [slot, engine] : engines) {
    if (engine.report.has_generation()) *report.add_ranks() = engine.report;
  }
  for (const v1::HeldSnapshot& snapshot : snapshots) *report.add_snapshots() = snapshot;
  for (const v1::ShardReport& shard : shards) *report.add_shards() = shard;
  for (const auto& [id, result] : results) *report.add_chores() = result;
  for (const v1::JobDirective& job : directive.jobs()) *report.add_generations() = job.generation();
  for (const v1::StepRow& row : rows) {
    if (row.sequence() > last_row_sent) *report.add_rows() = row;
  }
  last_row_sent = last_row;
  return report;
}

bool Machines::Linked(const Worker& a, const Worker& b) const {
  return broken_links.empty() || !broken_links.contains(std::minmax(a.info.name(), b.info.name()));
}

Worker* Machines::FindByAddress(const std::string& address) {
  for (auto& [name, worker] : workers) {
    if (worker.working() && worker.info.address() == address) return &worker;
  }
  return nullptr;
}

}  // namespace muster::coordinator::model
