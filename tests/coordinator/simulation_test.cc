// Seeded histories of the real core among model workers, with every kind of fault. MUSTER_SIMULATIONS sets how many,
// and MUSTER_FIRST_SEED where they begin.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "tests/coordinator/model/world.h"
#include "tests/support/scratch.h"

namespace muster::coordinator::model {
namespace {

// Mistakes in the wiring around the core, each of which an invariant must expose.
enum class Planted {
  kNone,
  kAnnouncesBeforeCommit,
  kForgetsCommittedCheckpoints,
  kForgetsThatJobsEnded,
  kNobodyAges,
  kIgnoresTheLoss
};

struct Plan {
  int seed = 0;
  Planted planted = Planted::kNone;
  // Instead of crashing at random, the coordinator crashes at this half of a commit: before the first, after the
  // first, before the second, and so on.
  int crash_point = -1;
};

class Simulation : public World {
 public:
  explicit Simulation(const Plan& plan) : plan_(plan), random_(plan.seed) {
    on_whole = std::bind_front(&Simulation::NoteWhole, this);
    on_restore = std::bind_front(&Simulation::CheckRestore, this);
    disk.keepers_ignore_the_loss = plan.planted == Planted::kIgnoresTheLoss;
  }

  // The invariant that broke, with the jobs' events, or nothing.
  std::string Run() {
    try {
      Play();
      return "";
    } catch (const std::exception& broken) {
      std::string story = absl::StrCat(broken.what(), " (seed ", plan_.seed, ", crash point ", plan_.crash_point, ")");
      for (const auto& [id, job] : store.jobs) {
        absl::StrAppend(&story, "\n", id, ": ", job.record.status().reason(), "\n  ",
                        absl::StrJoin(job.events, "\n  "));
      }
      return story;
    }
  }

  int crash_points() const { return crash_points_; }

 private:
  static constexpr int kFaultyTicks = 32;
  static constexpr int kMaxCalmTicks = 2000;
  static constexpr int kSteps = 12;

  // Checks `holds`, and builds no message unless it fails.
  template <typename... Words>
  static void Require(bool holds, const Words&... words) {
    if (!holds) throw std::runtime_error(absl::StrCat(words...));
  }

  int Pick(size_t count) { return static_cast<int>(random_() % count); }
  bool OneIn(int count) { return Pick(count) == 0; }

  void Play() {
    for (const char* name : {"a", "b", "c"}) StartWorker(name, 2);
    for (int count = 1 + Pick(3); count > 0; --count) PlanJob();
    for (int tick = 0; tick < kFaultyTicks; ++tick) {
      if (OneIn(4)) Disturb();
      if (OneIn(3)) Repair(std::next(workers.begin(), Pick(workers.size()))->first);
      Live(/*restart=*/OneIn(2));
    }
    faulty_ = false;
    disk.shard_error.clear();
    broken_links.clear();
    const bool crowded = plan_.crash_point < 0 && OneIn(5);
    for (int tick = 0; !AllEnded(); ++tick) {
      Require(tick < kMaxCalmTicks, crowded ? "no job starves" : "every job finishes once faults stop");
      if (crowded && cluster) Crowd();
      for (const auto& [name, worker] : workers) Repair(name);
      for (const auto& [id, request] : requests_) {
        if (cluster && store.jobs.contains(id) && State(id) == v1::JOB_STATE_PAUSED)
          cluster->Resume(kAdmin, id).IgnoreError();
      }
      Live(/*restart=*/true);
    }
    for (const auto& [id, request] : requests_) CheckOutcome(id, store.jobs.at(id));
  }

  // An endless stream of small jobs, of the others' priority or above. Each tick is then a minute to those that wait.
  void Crowd() {
    if (plan_.planted != Planted::kNobodyAges) now += absl::Minutes(1);
    std::erase_if(crowd_, [&](const std::string& id) { return cluster->Delete(kAdmin, id).ok(); });
    if (crowd_.size() >= 8) return;
    const std::string id = absl::StrCat("small-", ++crowd_serial_);
    v1::SubmitJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec() = ScriptWith(1, "");
    (*spec.mutable_env())["STEPS"] = absl::StrCat(4 + Pick(6));
    spec.set_output_dir("/runs/" + id);
    spec.set_priority(Pick(3));
    crowd_.insert(cluster->Submit(kAdmin, request, id).value());
  }

  void PlanJob() {
    static const std::vector<v1::JobSpec> kSpecs = {
        SpecWith("parallel { data: 2 }"),
        SpecWith("parallel { data: 2 pipeline: 2 }"),
        SpecWith("parallel { data: 3 min_data: 1 }"),
        SpecWith("parallel { data: 2 zero: 1 }"),
        SpecWith("parallel { tensor: 2 }"),
        SpecWith("parallel { data: 2 } resources { pins { host: 'b' slot: 1 } pins { host: 'c' } }"),
        ScriptWith(2, ""),
        ScriptWith(5, "env { key: 'SILENT' value: '1' }")};
    const std::string id = absl::StrCat("job-", requests_.size());
    v1::SubmitJobRequest& request = requests_[id];
    request.set_request_id(id);
    v1::JobSpec& spec = *request.mutable_spec() = kSpecs[Pick(kSpecs.size())];
    spec.set_output_dir("/runs/" + id);
    spec.set_priority(Pick(3));
    arrivals_[id] = requests_.size() == 1 ? 0 : Pick(kFaultyTicks / 2);
    if (!spec.command().empty()) {
      (*spec.mutable_env())["STEPS"] = absl::StrCat(kSteps);
      return;
    }
    spec.mutable_train()->set_steps(kSteps);
    spec.mutable_checkpoint()->set_every(2 + Pick(4));
    spec.mutable_checkpoint()->set_keep(1 + Pick(2));
    spec.mutable_recovery()->set_snapshot_every(Pick(4));
    if (OneIn(3)) (*spec.mutable_env())["DIVERGES_AT"] = absl::StrCat(4 + Pick(kSteps - 4));
    const v1::JobSpec& first = requests_.at("job-0").spec();
    if (id == "job-0" || !first.command().empty() || !OneIn(3)) return;
    // A rival, which reaches the first job's folder through a link.
    disk.links[spec.output_dir()] = first.output_dir();
    *spec.mutable_env() = first.env();
    rivals_.insert({id, "job-0"});
  }

  void Live(bool restart) {
    if (!cluster && restart) StartCoordinator();
    for (const auto& [id, request] : requests_) {
      if (arrivals_[id]-- > 0 || !cluster || acknowledged_.contains(id)) continue;
      const absl::StatusOr<std::string> reply = cluster->Submit(kAdmin, request, id);
      Require(reply.ok(), "a submit can be retried: ", reply.status().message());
      if (FinishRound()) acknowledged_.insert(id);
    }
    Tick();
    CheckCheckpoints();
    CheckEndings();
  }

  void Disturb() {
    auto& [name, worker] = *std::next(workers.begin(), Pick(workers.size()));
    const std::string& job = std::next(requests_.begin(), Pick(requests_.size()))->first;
    Engine* engine = FindEngine(job, Pick(2));
    const bool at_work = engine != nullptr && engine->report.has_generation();
    const bool script = !requests_[job].spec().command().empty();
    const int fault = Pick(17);
    if (fault <= 1 && at_work) FailEngine(*engine, v1::FAILURE_KIND_KILLED);
    if (fault <= 1 && at_work) ++kills_[job];
    if (fault == 2 && at_work && script) FailEngine(*engine, v1::FAILURE_KIND_EXITED, 3);
    if (fault == 2 && at_work && !script) {
      const bool corrupt = OneIn(2);
      FailEngine(*engine, corrupt ? v1::FAILURE_KIND_CORRUPTION : v1::FAILURE_KIND_ERROR);
      if (corrupt) engine->report.mutable_failure()->add_suspects(engine->report.rank());
    }
    // Nobody can tell that a script hangs before it has reported.
    if (fault == 3 && at_work && engine->report.phase() == v1::PHASE_STEPPING && engine->report.progress() > 0)
      engine->hung = true;
    if (fault == 4 || fault == 5) worker.alive = false;
    if (fault == 6) worker.frozen = true;
    if (fault == 7) worker.leaving = true;
    if (fault == 8) disk.shard_error = disk.shard_error.empty() ? "No space left on device" : "";
    if (fault == 9) broken_links.insert({"a", "b"});
    // A job whose only node lacks the mount from the start cannot tell, and rightly trains on that node's own disk.
    const auto has_folder = [&](const auto& entry) {
      return !entry.second.spec().command().empty() ||
             (store.jobs.contains(entry.first) && store.jobs[entry.first].record.has_committed());
    };
    if (fault == 15 && std::ranges::all_of(requests_, has_folder)) worker.mount = Mount::kMissing;
    if (fault == 16) {
      const bool everywhere = OneIn(2);
      for (auto& [other_name, other] : workers) {
        if (everywhere || other_name == name) other.mount = Mount::kHung;
      }
    }
    if (!cluster) return;
    if (fault == 10) (OneIn(3) ? cluster->Cancel(kAdmin, job) : cluster->Pause(kAdmin, job)).IgnoreError();
    if (fault == 11 && store.jobs.contains(job) && store.jobs[job].record.goal() == v1::JOB_STATE_PAUSED) {
      cluster->Resume(kAdmin, job).IgnoreError();
    }
    if (fault == 12) Drain(name, /*undo=*/false);
    if (fault == 14) Cordon(name, /*undo=*/false);
    if (fault == 13) {
      v1::ResizeJobRequest request;
      request.set_job(job);
      *request.mutable_parallel() = requests_[job].spec().parallel();
      request.mutable_parallel()->set_data(1 + Pick(3));
      cluster->Resize(kAdmin, request).IgnoreError();
    }
    FinishRound();
  }

  void Drain(const std::string& name, bool undo) {
    v1::DrainNodeRequest request;
    request.set_node(name);
    request.set_undo(undo);
    cluster->Drain(request).IgnoreError();
  }

  void Cordon(const std::string& name, bool undo) {
    v1::CordonNodeRequest request;
    request.set_node(name);
    request.set_undo(undo);
    cluster->Cordon(request).IgnoreError();
  }

  void Repair(const std::string& name) {
    workers[name].frozen = false;
    workers[name].mount = Mount::kShared;
    if (!workers[name].alive) StartWorker(name, 2);
    if (cluster && store.nodes.contains(name) && (store.nodes[name].drained() || store.nodes[name].catches() > 0))
      Drain(name, /*undo=*/true);
    if (cluster && store.nodes.contains(name) && store.nodes[name].cordoned()) Cordon(name, /*undo=*/true);
  }

  Fate ChooseFate() override {
    const int fate = faulty_ ? Pick(50) : 49;
    return fate < 1 ? Fate::kLost : fate < 7 ? Fate::kLate : fate < 10 ? Fate::kRepeated : Fate::kArrives;
  }

  bool CrashesHere() {
    const bool chosen = crash_points_++ == plan_.crash_point;
    return plan_.crash_point >= 0 ? chosen : faulty_ && OneIn(40);
  }

  void CarryOut(Decision& decision) override {
    const bool commits = decision.HasWrites();
    const bool early = plan_.planted == Planted::kAnnouncesBeforeCommit;
    if (early) CheckAndAnnounce(decision);
    if (commits && CrashesHere()) return KillCoordinator();
    CheckFencing(decision);
    for (const JobRecord& record : decision.jobs) CheckSharing(decision, record);
    if (plan_.planted == Planted::kForgetsCommittedCheckpoints) {
      std::erase_if(decision.changes,
                    [](const Change& change) { return std::holds_alternative<PutCheckpoint>(change.what); });
    }
    if (plan_.planted == Planted::kForgetsThatJobsEnded) {
      std::erase_if(decision.jobs, [](const JobRecord& job) { return job.status().end_time() > 0; });
    }
    store.Commit(decision);
    if (!decision.jobs.empty()) CheckStoredSlots();
    if (commits && CrashesHere()) return KillCoordinator();
    if (!early) CheckAndAnnounce(decision);
  }

  // What the real store would refuse.
  void CheckFencing(const Decision& decision) {
    for (const Change& change : decision.changes) {
      int64_t& latest = issued_[change.job_id];
      if (const auto* issue = std::get_if<IssueGeneration>(&change.what)) {
        Require(issue->number > std::exchange(latest, issue->number), "one live generation a job: it went back");
      } else if (const auto* commit = std::get_if<PutCheckpoint>(&change.what)) {
        v1::SavePoint& saved = saved_[change.job_id];
        saved = std::max(saved, PointOf(commit->record.checkpoint()));
      }
    }
  }

  // Ranks that are taken to be still starting are not asked to save, though a report of theirs may only be late.
  static bool EndedUnheard(const JobRecord& record) {
    return record.generation().restored_from() == v1::RESTORED_FROM_UNSPECIFIED && record.restores().empty();
  }

  // Before the decision is stored.
  void CheckSharing(const Decision& decision, const JobRecord& record) {
    const std::string& id = record.status().id();
    if (!store.jobs.contains(id)) return;
    const MemoryStore::Job& before = store.jobs.at(id);
    for (const RankAssignment& assignment : record.generation().seats()) {
      const auto is_uncordoned = [&](const NodeRecord& node) {
        return node.info().name() == assignment.node() && !node.cordoned();
      };
      if (!store.nodes.contains(assignment.node()) || !store.nodes.at(assignment.node()).cordoned() ||
          std::ranges::any_of(decision.nodes, is_uncordoned))
        continue;
      Require(std::ranges::any_of(before.record.generation().seats(),
                                  [&](const RankAssignment& had) {
                                    return had.node() == assignment.node() && had.slot() == assignment.slot();
                                  }),
              "a cordoned node gets no new rank: ", assignment.node());
    }
    const std::string& by = record.turn().preempted_by();
    if (by.empty()) return;
    if (before.record.turn().preempted_by().empty() && crowd_serial_ == 0) {
      Require(requests_.at(by).spec().priority() > record.spec().priority(), "only a higher priority preempts at once");
    }
    if (record.status().state() == v1::JOB_STATE_PENDING && record.spec().command().empty() &&
        record.incident_count() == 0 && !EndedUnheard(record)) {
      Require(record.status().step() <= saved_[id].step(), "preemption loses no step: ", id, " was at ",
              record.status().step());
    }
  }

  void CheckAndAnnounce(const Decision& decision) {
    for (const auto& [stream, update] : decision.updates) {
      const auto wire = std::ranges::find_if(wires_, [&](const auto& entry) { return entry.second.stream == stream; });
      if (update.has_directive() && wire != wires_.end()) CheckDirective(wire->first, update.directive());
    }
    Announce(decision);
  }

  void CheckDirective(const std::string& node, const v1::NodeDirective& directive) {
    std::set<int> slots;
    for (const v1::JobDirective& job : directive.jobs()) {
      const int64_t generation = job.generation().generation();
      Announced& announced = announced_[job.generation().job_id()];
      Require(generation >= announced.generation, "one live generation a job: an older one was announced");
      if (generation > announced.generation) announced = {.generation = generation};
      Require(!announced.over || job.command() == v1::COMMAND_ABORT,
              "one live generation a job: an aborted one is back");
      announced.over = job.command() == v1::COMMAND_ABORT;
      for (const v1::RankAssignment& assignment : job.ranks()) {
        Require(slots.insert(assignment.slot()).second, "one owner a slot: node ", node, " was given two");
        const std::pair place(node, assignment.slot());
        Require(announced.assignments.try_emplace(assignment.rank(), place).first->second == place,
                "one live generation a job: rank ", assignment.rank(), " was placed twice");
      }
    }
  }

  void CheckStoredSlots() const {
    std::set<std::pair<std::string, int>> taken;
    for (const auto& [id, job] : store.jobs) {
      for (const RankAssignment& assignment : job.record.generation().seats()) {
        Require(assignment.node().empty() || taken.emplace(assignment.node(), assignment.slot()).second,
                "one owner a slot: ", assignment.node());
      }
    }
  }

  void NoteWhole(const v1::JobDirective& job, const v1::SavePoint& point) {
    if (issued_[job.generation().job_id()] > point.generation()) return;
    Whole& whole = whole_[&disk.At(job.spec().output_dir())];
    whole.newest = std::max(whole.newest, point);
    whole.highest_step = std::max(whole.highest_step, point.step());
    if (!HasDivergedBy(job.spec(), point.step())) whole.good_step = std::max(whole.good_step, point.step());
  }

  void CheckRestore(const v1::JobDirective& job, const v1::RankReport& outcome) {
    if (outcome.restored_from() < v1::RESTORED_FROM_CHECKPOINT) return;
    // A checkpoint can outlive every node that had the rows before it, and the coordinator then never gets those.
    const std::string& id = job.generation().job_id();
    for (int64_t row = 1; row < outcome.restored_step(); ++row) {
      if (!store.jobs.at(id).rows.contains(row)) died_with_nodes_[id].insert(row);
    }
    const int64_t step = whole_[&disk.At(job.spec().output_dir())].newest.step();
    Require(outcome.restored_step() >= step, "the newest good state is restored: not step ", outcome.restored_step(),
            " but ", step);
  }

  void CheckCheckpoints() {
    for (const auto& [id, request] : requests_) {
      const OutputFolder& folder = disk.At(request.spec().output_dir());
      Whole left;
      for (const auto& [point, checkpoint] : folder.checkpoints) {
        if (!checkpoint.whole()) continue;
        left.highest_step = std::max(left.highest_step, point.step());
        if (!HasDivergedBy(request.spec(), point.step())) left.good_step = std::max(left.good_step, point.step());
      }
      const Whole& ever = whole_[&folder];
      Require(left.highest_step >= ever.highest_step, "the newest good state stays: step ", ever.highest_step,
              " is gone");
      // The weights after the last good loss are those that gave the first bad one, so the checkpoint before serves.
      const bool may_be_ruined = HasDivergedBy(request.spec(), ever.good_step + 1) && left.good_step > 0;
      Require(left.good_step >= ever.good_step || may_be_ruined, "the newest good state stays: step ", ever.good_step,
              " is gone, though the loss went bad after it");
      if (!saved_.contains(id) || saved_[id].step() == 0) continue;
      const auto& known = store.jobs.at(id).checkpoints;
      Require(!known.empty() && known.rbegin()->first >= saved_[id],
              "committed checkpoints stay: none has reached step ", saved_[id].step());
    }
  }

  // Judged by what a client would see.
  void CheckEndings() {
    if (!cluster) return;
    for (const std::string& id : acknowledged_) {
      Require(cluster->JobId(id).ok(), "an acknowledged job stays");
      const v1::JobState state = Must(cluster->ViewJob(id)).job.state();
      if (state >= v1::JOB_STATE_COMPLETED) ended_.try_emplace(id, state);
      Require(!ended_.contains(id) || ended_[id] == state, "finished jobs stay finished");
    }
  }

  void CheckOutcome(const std::string& id, const MemoryStore::Job& job) {
    const std::string& reason = job.record.status().reason();
    const bool refused = rivals_.contains(id) && reason.starts_with("it is in use");
    // Random kills may, very rarely, all fall at one point.
    const bool followed = kills_[id] >= 5 && reason.starts_with("5 attempts");
    Require(State(id) != v1::JOB_STATE_FAILED || reason.starts_with("3 attempts") || followed || refused,
            "no job fails without cause");
    // A cancel of a job that has only its folder left to tidy ends it without that.
    const auto gave_up = [](const std::string& event) { return event.starts_with("Cancelled again"); };
    if (State(id) != v1::JOB_STATE_COMPLETED || std::ranges::any_of(job.events, gave_up)) return;
    // Each has only the rows of its own turn in the folder.
    if (rivals_.contains(id)) return Require(saved_[id].step() == kSteps, "a completed job has its last checkpoint");
    std::vector<int64_t> steps(kSteps);
    std::iota(steps.begin(), steps.end(), 1);
    const OutputFolder& folder = disk.folders[job.record.spec().output_dir()];
    if (!job.record.spec().command().empty()) {
      // A script's rows have no second copy, so those of a node that died may be missing.
      Require(folder.metrics == job.Steps(), "metrics.jsonl has a script's rows: ", absl::StrJoin(folder.metrics, " "));
      return;
    }
    const auto is_whole = [&](const std::vector<int64_t>& rows) {
      std::vector<int64_t> expected = steps;
      std::erase_if(expected, [&](int64_t step) {
        return died_with_nodes_[id].contains(step) && std::ranges::count(rows, step) == 0;
      });
      return rows == expected;
    };
    Require(is_whole(job.Steps()), "a completed job has one row a step: ", absl::StrJoin(job.Steps(), " "));
    Require(is_whole(folder.metrics), "metrics.jsonl has one row a step: ", absl::StrJoin(folder.metrics, " "));
    const auto marked = [](const auto& entry) { return entry.second.marked; };
    Require(std::ranges::count_if(folder.checkpoints, marked) <=
                job.record.spec().checkpoint().keep() + (HasDivergedBy(job.record.spec(), kSteps) ? 1 : 0),
            "retention holds");
    Require(saved_[id].step() == kSteps && folder.checkpoints.at(saved_[id]).marked,
            "a completed job has its last checkpoint");
  }

  v1::JobState State(const std::string& id) const { return store.jobs.at(id).record.status().state(); }
  bool AllEnded() const { return ended_.size() == requests_.size(); }

  struct Announced {
    int64_t generation = 0;
    bool over = false;
    std::map<int, std::pair<std::string, int>> assignments;
  };

  const Plan plan_;
  std::mt19937 random_;
  bool faulty_ = true;
  int crash_points_ = 0;
  std::map<std::string, v1::SubmitJobRequest> requests_;
  // The ticks until each is submitted.
  std::map<std::string, int> arrivals_;
  std::map<std::string, int> kills_;
  std::set<std::string> crowd_;
  int crowd_serial_ = 0;
  std::set<std::string> acknowledged_;
  std::map<std::string, int64_t> issued_;
  std::set<std::string> rivals_;
  std::map<std::string, std::set<int64_t>> died_with_nodes_;
  // By job: the newest checkpoint that the coordinator has heard of.
  std::map<std::string, v1::SavePoint> saved_;
  // By folder, of the sets of shards that became whole before a later generation began.
  struct Whole {
    v1::SavePoint newest;
    int64_t highest_step = 0;
    // The last before the loss went bad.
    int64_t good_step = 0;
  };
  std::map<const OutputFolder*, Whole> whole_;
  std::map<std::string, Announced> announced_;
  std::map<std::string, v1::JobState> ended_;
};

TEST(SimulationTest, InvariantsHoldInEveryHistory) {
  int histories = 150;
  if (const char* asked = std::getenv("MUSTER_SIMULATIONS")) {
    ASSERT_TRUE(absl::SimpleAtoi(asked, &histories) && histories > 0) << "MUSTER_SIMULATIONS must be a positive number";
  }
  int first = 0;
  if (const char* asked = std::getenv("MUSTER_FIRST_SEED")) {
    ASSERT_TRUE(absl::SimpleAtoi(asked, &first)) << "MUSTER_FIRST_SEED must be a number";
  }
  std::atomic<int> next_seed = first;
  std::mutex mutex;
  std::map<int, std::string> broken;
  std::vector<std::jthread> threads(std::max(1U, std::thread::hardware_concurrency()));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int seed = next_seed++; seed < first + histories; seed = next_seed++) {
        std::string story = Simulation({.seed = seed}).Run();
        const std::lock_guard lock(mutex);
        if (!story.empty()) broken[seed] = std::move(story);
      }
    });
  }
  threads.clear();
  for (const auto& [seed, story] : broken) std::cout << story.substr(0, story.find('\n')) << '\n';
  EXPECT_TRUE(broken.empty()) << broken.size() << " of " << histories
                              << " broke; the first: " << broken.begin()->second;
}

TEST(SimulationTest, InvariantsHoldWithACrashAtEachCommit) {
  for (const int seed : {1, 2}) {
    for (int point = 0;; ++point) {
      Simulation simulation({.seed = seed, .crash_point = point});
      ASSERT_EQ(simulation.Run(), "");
      if (point >= simulation.crash_points()) break;
    }
  }
}

void ExpectToCatch(Planted planted, std::string_view invariant) {
  for (int seed = 0; seed < 1000; ++seed) {
    if (Simulation({.seed = seed, .planted = planted}).Run().starts_with(invariant)) {
      EXPECT_EQ(Simulation({.seed = seed}).Run(), "") << "the history breaks without the planted fault too";
      return;
    }
  }
  ADD_FAILURE() << "no history broke \"" << invariant << "\"";
}

TEST(SimulationTest, CatchesAnAnnouncementBeforeItsCommit) {
  ExpectToCatch(Planted::kAnnouncesBeforeCommit, "one live generation a job");
}

TEST(SimulationTest, CatchesAStoreThatForgetsCheckpoints) {
  ExpectToCatch(Planted::kForgetsCommittedCheckpoints, "committed checkpoints stay");
}

TEST(SimulationTest, CatchesRetentionThatIgnoresTheLoss) {
  ExpectToCatch(Planted::kIgnoresTheLoss, "the newest good state stays");
}

TEST(SimulationTest, CatchesAQueueInWhichNobodyAges) { ExpectToCatch(Planted::kNobodyAges, "no job starves"); }

TEST(SimulationTest, CatchesAStoreThatForgetsThatAJobEnded) {
  ExpectToCatch(Planted::kForgetsThatJobsEnded, "finished jobs stay finished");
}

}  // namespace
}  // namespace muster::coordinator::model
