// What the store keeps, without a disk, so that thousands of histories run in seconds.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "common/formats/save_point.h"
#include "coordinator/core/decision.h"

namespace muster::coordinator::model {

struct MemoryStore {
  struct Job {
    JobRecord record;
    std::map<v1::SavePoint, CheckpointRecord> checkpoints;
    // The generation of each step's row.
    std::map<int64_t, int64_t> rows;
    v1::StepMetrics newest_row;
    std::map<int, v1::Incident> incidents;
    std::vector<std::string> events;

    void operator()(const IssueGeneration&) {}
    void operator()(const ForgetJob&) {}
    void operator()(const PutFiles&) {}
    void operator()(const PutCheckpoint& put) {
      checkpoints[v1::MakeSavePoint(put.record.checkpoint().generation(), put.record.checkpoint().step())] = put.record;
    }
    void operator()(const ForgetCheckpoint& forget) { checkpoints.erase(forget.point); }
    void operator()(const PutRow& row) {
      rows[row.metrics.step()] = row.generation;
      newest_row = row.metrics;
    }
    void operator()(const RollBackRows& rollback) {
      std::erase_if(rows, [&](const auto& row) {
        return row.first > rollback.restore.step() && row.second < rollback.restore.generation();
      });
    }
    void operator()(const IncidentRecord& incident) { incidents[incident.index()] = incident.incident(); }
    void operator()(const v1::Event& event) { events.push_back(event.message()); }

    std::vector<int64_t> Steps() const {
      std::vector<int64_t> steps;
      for (const auto& [step, generation] : rows) steps.push_back(step);
      return steps;
    }
  };

  std::map<std::string, Job> jobs;
  std::map<std::string, NodeRecord> nodes;
  // Whether LoadJob works.
  bool readable = true;

  void Commit(const Decision& decision) {
    for (const std::string& name : decision.forgotten_nodes) nodes.erase(name);
    for (const JobRecord& record : decision.jobs) jobs[record.status().id()].record = record;
    for (const NodeRecord& record : decision.nodes) nodes[record.info().name()] = record;
    for (const Change& change : decision.changes) {
      std::visit(jobs[change.job_id], change.what);
      if (std::holds_alternative<ForgetJob>(change.what)) jobs.erase(change.job_id);
    }
  }

  StoredState Load() const {
    StoredState state;
    for (const auto& [name, record] : nodes) state.nodes.push_back(record);
    for (const auto& [id, job] : jobs) state.jobs.push_back(LoadJob(id, /*with_rows=*/true).value());
    return state;
  }

  absl::StatusOr<StoredJob> LoadJob(const std::string& id, bool with_rows) const {
    if (!readable) return absl::UnavailableError("the store cannot be read");
    if (!jobs.contains(id)) return absl::NotFoundError(id);
    const Job& job = jobs.at(id);
    StoredJob stored{.record = job.record, .last_row = job.newest_row};
    for (const auto& [point, record] : job.checkpoints) stored.checkpoints.push_back(record);
    stored.last_row.set_step(job.rows.empty() ? 0 : job.rows.rbegin()->first);
    if (!with_rows) return stored;
    for (const auto& [step, generation] : job.rows) stored.rows.Add(v1::MakeSavePoint(generation, step));
    return stored;
  }
};

}  // namespace muster::coordinator::model
