// Jobs that run the user's own program, here shell scripts.
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/formats/step_values.h"
#include "tests/worker/agent/rig.h"
#include "worker/agent/jobs/report_reader.h"
#include "worker/agent/process/environment.h"
#include "worker/agent/process/process_tree.h"

namespace muster::agent {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsSupersetOf;

v1::JobSpec& SpecOf(v1::NodeDirective& directive) { return *directive.mutable_jobs(0)->mutable_spec(); }

class CommandsTest : public WorkerRig {
 protected:
  CommandsTest() { StartNode("a", 3); }

  v1::NodeDirective Launch(std::string_view script, int64_t generation = 1, double timeout_seconds = 600) {
    v1::NodeDirective directive = RunningScript(generation, 1, script);
    SpecOf(directive).mutable_recovery()->set_timeout_seconds(timeout_seconds);
    coordinator_.Direct("a", directive);
    return directive;
  }

  void Order(v1::NodeDirective directive, v1::Command command) {
    directive.mutable_jobs(0)->set_command(command);
    coordinator_.Direct("a", directive);
  }

  // What `env` wrote to that file.
  Variables AwaitVariables(const std::string& file) const {
    const std::string text = AwaitLine(file);
    Variables variables;
    for (const std::string_view line : absl::StrSplit(text, '\n')) {
      variables.insert(std::pair<std::string, std::string>(absl::StrSplit(line, absl::MaxSplits('=', 1))));
    }
    return variables;
  }

  // Gives a node these ranks, each on the slot that follows it.
  void Place(const std::string& node, v1::NodeDirective directive, const std::vector<std::pair<int, int>>& ranks) {
    directive.mutable_jobs(0)->clear_ranks();
    for (const auto& [rank, slot] : ranks) {
      v1::RankAssignment& assignment = *directive.mutable_jobs(0)->add_ranks();
      assignment.set_rank(rank);
      assignment.set_slot(slot);
    }
    coordinator_.Direct(node, directive);
  }

  const std::string dump_variables_ = "env > draft-$RANK; mv draft-$RANK env-$RANK";
};

TEST_F(CommandsTest, RanksOnTwoNodesGetTheLaunchersVariables) {
  StartNode("b", 1);
  v1::NodeDirective directive = RunningScript(4, 3, dump_variables_);
  directive.mutable_jobs(0)->set_restart_count(2);
  SpecOf(directive).mutable_resources()->set_threads_per_rank(5);
  SpecOf(directive).mutable_resources()->set_rank_table("/site/hccl.json");
  (*SpecOf(directive).mutable_env())["NCCL_DEBUG"] = "WARN";
  Place("a", directive, {{1, 2}, {2, 1}});
  Place("b", directive, {{0, 0}});
  const Variables first = AwaitVariables("env-0");
  EXPECT_THAT(first, IsSupersetOf(Variables{{"GROUP_RANK", "0"}, {"LOCAL_RANK", "0"}, {"LOCAL_WORLD_SIZE", "1"}}));
  EXPECT_THAT(AwaitVariables("env-1"), IsSupersetOf(Variables{{"RANK", "1"},
                                                              {"RANK_ID", "1"},
                                                              {"WORLD_SIZE", "3"},
                                                              {"RANK_SIZE", "3"},
                                                              {"LOCAL_RANK", "0"},
                                                              {"DEVICE_ID", "2"},
                                                              {"LOCAL_WORLD_SIZE", "2"},
                                                              {"GROUP_RANK", "1"},
                                                              {"GROUP_WORLD_SIZE", "2"},
                                                              {"MASTER_ADDR", "127.0.0.1"},
                                                              {"MASTER_PORT", first.at("MASTER_PORT")},
                                                              {"TORCHELASTIC_RESTART_COUNT", "2"},
                                                              {"RANK_TABLE_FILE", "/site/hccl.json"},
                                                              {"OMP_NUM_THREADS", "5"},
                                                              {"GLOO_SOCKET_IFNAME", "lo"},
                                                              {"NCCL_DEBUG", "WARN"},
                                                              {"MUSTER_JOB_ID", "job"},
                                                              {"MUSTER_OUTPUT_DIR", output_dir_.string()}}));
  AwaitRank("b", 4, v1::PHASE_FINISHED);
}

TEST_F(CommandsTest, OnAGpuNodeAJobSeesOnlyItsOwnDevices) {
  StartNode("b", 1, [](WorkerOptions& options) {
    const Machine machine{.cores = {options.plan.node_cpus},
                          .gpus = {.devices = {{.visible_as = "4"}, {.visible_as = "6"}, {.visible_as = "7"}}}};
    options.plan = Must(PlanSlots(machine, v1::DEVICE_CUDA, 0));
  });
  v1::NodeDirective directive = RunningScript(1, 2, dump_variables_);
  (*SpecOf(directive).mutable_env())["OMP_NUM_THREADS"] = "9";
  Place("b", directive, {{0, 2}, {1, 1}});
  EXPECT_THAT(AwaitVariables("env-0"),
              IsSupersetOf(Variables{
                  {"CUDA_VISIBLE_DEVICES", "7,6"}, {"LOCAL_RANK", "0"}, {"DEVICE_ID", "0"}, {"OMP_NUM_THREADS", "9"}}));
}

TEST_F(CommandsTest, ArgumentsArriveAsTheyAreAndOutputIsTheLog) {
  const std::vector<std::string> words = {"two words", "$HOME; touch made", "`id` 'a' \"b\" * \\", "", "é | > &"};
  v1::NodeDirective directive = RunningScript(1, 1, "");
  SpecOf(directive).clear_command();
  SpecOf(directive).add_command("printf");
  SpecOf(directive).add_command("<%s>\n");
  for (const std::string& word : words) SpecOf(directive).add_command(word);
  coordinator_.Direct("a", directive);
  Await("the lines", [&] { return coordinator_.seen().logs.size() == words.size(); });
  for (size_t i = 0; i < words.size(); ++i) EXPECT_EQ(coordinator_.seen().logs[i].text(), "<" + words[i] + ">");
}

TEST_F(CommandsTest, AProgramIsPinnedMeasuredAndStartsWithNothingOfTheWorkers) {
  Launch("echo > up; exec sleep 600");
  const int pid = AwaitRank("a", 1, v1::PHASE_STEPPING).pid();
  AwaitLine("up");
  const std::vector<int> slot_cpus = Must(PlanSlots(Must(ProbeMachine()), v1::DEVICE_CPU, 3)).slots[0].cpus;
  cpu_set_t cpus;
  ASSERT_EQ(sched_getaffinity(pid, sizeof(cpus), &cpus), 0);
  EXPECT_EQ(CPU_COUNT(&cpus), slot_cpus.size());
  EXPECT_TRUE(CPU_ISSET(slot_cpus[0], &cpus));
  const std::filesystem::path proc = absl::StrCat("/proc/", pid);
  Await("five descriptors", [&] { return std::distance(std::filesystem::directory_iterator(proc / "fd"), {}) == 5; });
  EXPECT_THAT(Must(ReadFile(proc / "status")), testing::ContainsRegex("SigBlk:\t0+\nSigIgn:\t[0-9a-f]{9}0+\n"));
  coordinator_.AwaitReport("a", [](const auto& report) {
    return report.ranks(0).memory_bytes() > 0 && report.ranks(0).peak_memory_bytes() >= report.ranks(0).memory_bytes();
  });
}

TEST_F(CommandsTest, ReportsBecomeRowsAndProgressBeforeTheExitIsTold) {
  Launch(R"sh(echo '{"step": 1, "loss": 2.5, "total_steps": 9}' >&$MUSTER_REPORT_FD; echo oops >&3
           printf '{"step": 2, "loss": 1.5}' >&3)sh");
  const v1::RankReport rank = AwaitRank("a", 1, v1::PHASE_FINISHED);
  EXPECT_THAT((std::vector{rank.step(), rank.total_steps(), rank.progress()}), ElementsAre(2, 9, 2));
  const FakeCoordinator::Seen seen = coordinator_.seen();
  std::vector<double> losses;
  for (const v1::NodeReport& report : seen.reports.at("a")) {
    for (const v1::StepRow& row : report.rows()) losses.push_back(row.metrics().loss());
    if (report.ranks_size() > 0 && report.ranks(0).phase() == v1::PHASE_FINISHED) break;
  }
  EXPECT_THAT(losses, ElementsAre(2.5, 1.5));
  Await("the warning", [&] { return !coordinator_.seen().logs.empty(); });
  EXPECT_THAT(coordinator_.seen().logs[0].text(), HasSubstr("not one JSON object: oops"));
}

TEST_F(CommandsTest, AFailureTellsTheExitStatusOnceTheTreeIsGone) {
  Launch(kDaemonScript + "echo last words >&2; exit 42");
  const v1::RankReport rank = AwaitRank("a", 1, v1::PHASE_FAILED);
  EXPECT_EQ(rank.failure().kind(), v1::FAILURE_KIND_EXITED);
  EXPECT_EQ(rank.failure().exit_status(), 42);
  EXPECT_THAT(rank.log_tail(), ElementsAre("last words"));
  EXPECT_FALSE(IsAlive(std::stoi(AwaitLine("daemon"))));

  Launch("sleep 600", 2);
  kill(AwaitRank("a", 2, v1::PHASE_STEPPING).pid(), SIGKILL);
  const v1::Failure killed = AwaitRank("a", 2, v1::PHASE_FAILED).failure();
  EXPECT_EQ(killed.kind(), v1::FAILURE_KIND_KILLED);
  EXPECT_EQ(killed.exit_status(), 128 + SIGKILL);
}

TEST_F(CommandsTest, AStopLetsAChildSaveAfterItsWrapperHasGone) {
  // Between its fork and its exec, a child of the shell would swallow the signal.
  dir_.Write("trainer", R"sh(trap 'echo > asked; until [ -e go ]; do sleep 0.01; done; echo > saved; exit 0' TERM
                             sh -c 'echo > up; exec sleep 600' & wait)sh");
  const v1::NodeDirective directive = Launch("sh trainer; exit 1");
  const int wrapper = AwaitRank("a", 1, v1::PHASE_STEPPING).pid();
  AwaitLine("up");
  Order(directive, v1::COMMAND_STOP_TO_CHECKPOINT);
  AwaitLine("asked");
  Await("the wrapper's end", [&] { return !IsAlive(wrapper); });
  EXPECT_EQ(coordinator_.FreshReport("a").ranks(0).phase(), v1::PHASE_STEPPING);
  dir_.Write("go", "");
  AwaitRank("a", 1, v1::PHASE_STOPPED);
  AwaitLine("saved");
}

TEST_F(CommandsTest, WhatASuccessLeavesBehindHasItsTimeToStop) {
  dir_.Write("uploader", R"sh(trap 'echo > saved; exit 0' TERM; echo > up; while :; do sleep 0.01; done)sh");
  Launch("sh uploader & until [ -e up ]; do sleep 0.01; done");
  AwaitRank("a", 1, v1::PHASE_FINISHED);
  EXPECT_TRUE(std::filesystem::exists(dir_ / "saved"));
  coordinator_.Direct("a", {});
  coordinator_.AwaitReport("a", [](const auto& report) { return report.ranks().empty(); });
  Launch(kDaemonScript + "exit 0", 2, /*timeout_seconds=*/0.5);
  AwaitRank("a", 2, v1::PHASE_FINISHED);
  EXPECT_FALSE(IsAlive(std::stoi(AwaitLine("daemon"))));
}

TEST_F(CommandsTest, WhatIgnoresSigtermIsKilledBeforeTheNextGenerationStarts) {
  Launch(kDaemonScript + "sleep 600", 1, /*timeout_seconds=*/0.5);
  AwaitLine("daemon");
  // On another slot, so that the assignment alone does not keep the order.
  Place("a", RunningScript(2, 1, "! test -e /proc/$(cat daemon)"), {{0, 1}});
  AwaitRank("a", 2, v1::PHASE_FINISHED);
}

TEST_F(CommandsTest, ABlamedProgramIsKilledAtOnceWithoutAFailure) {
  v1::NodeDirective directive = Launch(kDaemonScript + "sleep 600");
  const int daemon = std::stoi(AwaitLine("daemon"));
  directive.mutable_jobs(0)->add_kill_pids(AwaitRank("a", 1, v1::PHASE_STEPPING).pid());
  Order(directive, v1::COMMAND_ABORT);
  AwaitRank("a", 1, v1::PHASE_ABORTED);
  EXPECT_FALSE(IsAlive(daemon));
}

TEST_F(CommandsTest, AStopBeforeTheOtherNodesHaveComeStartsNothing) {
  v1::NodeDirective directive = RunningScript(1, 1, "echo > ran");
  SpecOf(directive).mutable_parallel()->set_data(2);
  coordinator_.Direct("a", directive);
  Await("the wait", [&] { return coordinator_.seen().key_waiters == 1; });
  Order(directive, v1::COMMAND_STOP_TO_CHECKPOINT);
  AwaitRank("a", 1, v1::PHASE_STOPPED);
  Await("the wait's end", [&] { return coordinator_.seen().key_waiters == 0; });
  EXPECT_FALSE(std::filesystem::exists(dir_ / "ran"));
}

TEST_F(CommandsTest, AProgramThatCannotStartFailsForGoodAndSaysWhy) {
  Must(ReplaceFile(dir_ / "plain", "echo hello\n", 0777));
  Must(ReplaceFile(dir_ / "orphan", "#!/absent/python\n", 0777));
  dir_.Write("text", "");
  int64_t generation = 0;
  const auto expect = [&](const std::string& program, const std::string& words, auto adjust) {
    v1::NodeDirective directive = RunningScript(++generation, 1, "");
    SpecOf(directive).set_command(0, program);
    adjust(SpecOf(directive));
    coordinator_.Direct("a", directive);
    const v1::Failure failure = AwaitRank("a", generation, v1::PHASE_FAILED).failure();
    EXPECT_EQ(failure.kind(), v1::FAILURE_KIND_FATAL);
    EXPECT_THAT(failure.message(), HasSubstr(words));
    return failure.exit_status();
  };
  const auto as_is = [](v1::JobSpec&) {};
  EXPECT_EQ(expect("no-such-trainer", "\"no-such-trainer\": no such program", as_is), 127);
  EXPECT_EQ(expect("./text", "make it executable", as_is), 126);
  expect("./plain", "#!", as_is);
  expect("./orphan", "interpreter", as_is);
  expect("sh", "work_dir /absent", [](v1::JobSpec& spec) { spec.set_work_dir("/absent"); });
  expect("sh", "env.RANK", [](v1::JobSpec& spec) { (*spec.mutable_env())["RANK"] = "1"; });
}

TEST_F(CommandsTest, JobsOfBothKindsShareANodeAndEndApart) {
  v1::NodeDirective directive = Running(1, 1);
  for (const int slot : {1, 2}) {
    v1::JobDirective& job = *directive.add_jobs() =
        RunningScript(1, 1, "echo $MASTER_PORT > $MUSTER_JOB_ID; exec sleep 600").jobs(0);
    job.mutable_generation()->set_job_id(absl::StrCat("job", slot));
    job.mutable_ranks(0)->set_slot(slot);
  }
  coordinator_.Direct("a", directive);
  const int engine = nodes_.at("a").engines.AwaitRank(1, 0).pid();
  EXPECT_NE(AwaitLine("job1"), AwaitLine("job2"));
  const int kept = AwaitRank("a", 1, v1::PHASE_STEPPING, 1).pid();
  const int dropped = AwaitRank("a", 1, v1::PHASE_STEPPING, 2).pid();
  directive.mutable_jobs()->RemoveLast();
  coordinator_.Direct("a", directive);
  Await("the dropped job's end", [&] { return !IsAlive(dropped); });
  EXPECT_TRUE(IsAlive(kept) && IsAlive(engine));
}

class ReportReaderTest : public testing::Test {
 protected:
  std::vector<v1::StepMetrics> rows_;
  std::vector<std::string> warnings_;
  ReportReader reader_{{.on_row = [this](const v1::StepMetrics& row) { rows_.push_back(row); },
                        .on_warning = [this](std::string_view text) { warnings_.emplace_back(text); }}};
};

TEST_F(ReportReaderTest, ReadsWhatPythonWritesInAnyPieces) {
  reader_.Add("{\"step\": 10, \"total_steps\": 50}\n{\"step\": 14.0, \"loss\": NaN, \"loss_sc", Seconds(1));
  reader_.Add("ale\": 1024, \"grad_norm\": Infinity, \"lr\": 1e-3, \"tokens\": 64}\r\n\n", Seconds(3));
  reader_.Add("{\"step\": 15, \"loss\": -Infinity, \"a \\\" NaN\": 1}\n{\"step\": 15, \"loss\": 1}\n", Seconds(4));
  ASSERT_EQ(rows_.size(), 2);
  EXPECT_TRUE(std::isnan(rows_[0].loss()));
  EXPECT_THAT((std::vector{rows_[0].loss_scale(), rows_[0].grad_norm(), rows_[0].lr(), rows_[0].step_seconds(),
                           rows_[0].tokens_per_second(), rows_[1].loss(), rows_[1].loss_scale()}),
              ElementsAre(1024, INFINITY, 1e-3, 0.5, 128, -INFINITY, 1));
  EXPECT_THAT((std::vector{reader_.lines(), reader_.step(), reader_.total_steps()}), ElementsAre(4, 15, 50));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("NaN\" of a report is ignored")));
}

TEST_F(ReportReaderTest, FurtherNumbersJoinTheirStepsRowUpToACount) {
  reader_.Add("{\"step\": 1, \"loss\": 2, \"accuracy\": 0.5}\n{\"step\": 1, \"eval_loss\": 3, \"=A1\": 1}\n", {});
  ASSERT_EQ(rows_.size(), 2);
  EXPECT_THAT((std::vector{rows_[1].loss(), rows_[1].eval_loss()}), ElementsAre(2, 3));
  EXPECT_THAT(rows_[1].extra(), ElementsAre(testing::Pair("accuracy", 0.5)));
  for (int i = 0; i < kMaxExtraNames; ++i) reader_.Add(absl::StrCat("{\"step\": 2, \"n", i, "\": 1}\n"), {});
  EXPECT_EQ(rows_.back().extra_size(), kMaxExtraNames - 1);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("\"=A1\" of a report is ignored"), HasSubstr("is not kept")));
}

TEST_F(ReportReaderTest, BadLinesAreWarnedOfAndAreNoProgress) {
  reader_.Add("[1]\n{\"loss\": 1}\n{\"step\": -1}\n{\"step\": 1.5}\n{\"step\": 1, \"loss\": \"low\"}\n\x1b\xff\n", {});
  reader_.Add(std::string(1 << 20, '[') + "\n" + std::string(4000, '[') + "\n", {});
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("JSON object"), HasSubstr("no \"step\""), HasSubstr("whole number"),
                                     HasSubstr("whole number"), HasSubstr("\"loss\" must be a number"),
                                     HasSubstr("\\x1b\\xff"), HasSubstr("longer than"), HasSubstr("JSON object")));
  for (int i = 0; i < 100; ++i) reader_.Add("bad\n", {});
  EXPECT_EQ(warnings_.size(), 10);
  EXPECT_EQ(reader_.lines(), 0);
  reader_.Add("{\"step\": 7, \"loss\": 1}\n{\"step\": 1, \"loss\": 1}\n", Seconds(90));
  EXPECT_EQ(rows_.size(), 1);
  EXPECT_THAT(warnings_.back(), HasSubstr("step 1 is not charted"));
}

TEST_F(ReportReaderTest, AFloodIsThinnedAndKeepsItsEnd) {
  for (int step = 1; step <= 6000; ++step) reader_.Add(absl::StrCat("{\"loss\": 1, \"step\": ", step, "}\n"), {});
  EXPECT_EQ(rows_.size(), 5000);
  reader_.Tick(Seconds(1));
  EXPECT_EQ(rows_.back().step(), 6000);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("some are skipped")));
}

TEST(CredentialsTest, AreKnownByNameOrByValue) {
  const Variables harmless = {{"TOKENIZERS_PARALLELISM", "0"},
                              {"NCCL_IB_PKEY", "1"},
                              {"AWS_ENDPOINT_URL_S3", "http://localhost:9000/a@b"},
                              {"PATH", "/bin"}};
  Variables all = harmless;
  for (const char* name : {"MUSTER_TOKEN_FILE", "MUSTER_TLS_DIR", "AWS_PROFILE", "AWS_CONFIG_FILE", "HF_TOKEN",
                           "WANDB_API_KEY", "SSH_AUTH_SOCK", "GOOGLE_APPLICATION_CREDENTIALS", "db_password"}) {
    all[name] = "1";
  }
  all["HEADER"] = "Bearer " + kTestToken;
  all["https_proxy"] = "http://name:word@localhost:3128";
  EXPECT_EQ(WithoutCredentials(all, kTestToken), harmless);
}

TEST(ProcessTreeTest, PrivateMemoryLeavesOutSharedPages) {
  constexpr int64_t kBytes = 32 << 20;
  const auto growth = [&](int sharing) {
    const int64_t before = PrivateMemoryBytes(getpid());
    void* memory = mmap(nullptr, kBytes, PROT_WRITE | PROT_READ, sharing | MAP_ANONYMOUS, -1, 0);
    std::memset(memory, 1, kBytes);
    const int64_t after = PrivateMemoryBytes(getpid());
    munmap(memory, kBytes);
    return after - before;
  };
  // The kernel's counts lag by some pages for each core.
  EXPECT_GT(growth(MAP_PRIVATE), kBytes / 2);
  EXPECT_LT(growth(MAP_SHARED), kBytes / 2);
}

}  // namespace
}  // namespace muster::agent
