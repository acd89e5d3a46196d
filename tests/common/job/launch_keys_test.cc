// Commands, variables, pins and forks.
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/json.h"
#include "common/job/check.h"
#include "common/job/job_file.h"
#include "common/job/keys/keys.h"
#include "gmock/gmock.h"
#include "tests/support/small_job.h"

namespace muster {
namespace {

using absl::StrCat;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;
using ::testing::UnorderedElementsAre;

constexpr std::string_view kCommandJob = "command: [python, train.py]\n";
constexpr std::string_view kTwoDeviceTable = R"({"version": "1.0", "server_count": "1", "status": "completed",
  "server_list": [{"server_id": "192.0.2.10", "device": [
    {"device_id": "5", "device_ip": "198.51.100.15", "rank_id": "0"},
    {"device_id": "6", "device_ip": "198.51.100.16", "rank_id": "1"}]}]})";

class LaunchKeysTest : public ::testing::Test {
 protected:
  // Also checks that the result resolves and loads to itself.
  v1::JobSpec Resolved(std::string_view text, const std::vector<std::string>& sets = {}) {
    v1::JobSpec spec = Must(LoadJobFile(folder_.Write("job.yaml", text), sets));
    EXPECT_EQ(ToJson(Must(ResolveJob(spec))), ToJson(spec));
    for (const std::string& again : {ToYaml(spec), ToJson(spec)}) {
      EXPECT_EQ(ToJson(Must(LoadJobFile(folder_.Write("elsewhere/again.yaml", again), {}))), ToJson(spec));
    }
    return spec;
  }

  std::vector<std::string> Refusals(std::string_view text, const std::vector<std::string>& sets = {}) {
    return absl::StrSplit(LoadJobFile(folder_.Write("job.yaml", text), sets).status().message(), '\n');
  }

  static std::vector<std::string> Places(const v1::JobSpec& spec) {
    std::vector<std::string> places;
    for (const v1::Pin& pin : spec.resources().pins()) {
      places.push_back(pin.has_slot() ? StrCat(pin.host(), ":", pin.slot()) : pin.host());
    }
    return places;
  }

  SmallJobFolder folder_;
};

TEST_F(LaunchKeysTest, MapsKeepAnyScalarAsText) {
  const v1::JobSpec spec = Resolved(StrCat(kSmallJob, "env: {B: 010, A: yes, GONE: 1, NO: 1e-3}"),
                                    {"env.GONE=null", "env.C=[a: #b", "env.D=", "resources.labels.example.io/zone=1"});
  EXPECT_THAT(spec.env(), UnorderedElementsAre(Pair("A", "yes"), Pair("B", "010"), Pair("C", "[a: #b"), Pair("D", ""),
                                               Pair("NO", "1e-3")));
  EXPECT_THAT(spec.resources().labels(), ElementsAre(Pair("example.io/zone", "1")));
}

TEST_F(LaunchKeysTest, ACommandKeepsItsArgumentsAndGetsNoKeyOfAModel) {
  const v1::JobSpec spec = Resolved("command: [python, --lr, 1e-3, 010, yes, 1_0, '', 'a b', 'null']\nranks: 3");
  EXPECT_THAT(spec.command(), ElementsAre("python", "--lr", "1e-3", "010", "yes", "1_0", "", "a b", "null"));
  EXPECT_EQ(spec.parallel().data(), 3);
  EXPECT_EQ(spec.work_dir(), std::filesystem::canonical(folder_.path()));
  EXPECT_TRUE(spec.recovery().has_timeout_seconds() && spec.resources().has_device() && spec.has_priority());
  EXPECT_FALSE(spec.has_seed() || spec.has_model() || spec.has_train() || spec.parallel().has_tensor());
  EXPECT_EQ(Resolved(kCommandJob).ranks(), 1);
  EXPECT_THAT(AmendLayout(spec, {"parallel.data=2"}), FailsWith(absl::StatusCode::kInvalidArgument, "resized"));
}

TEST_F(LaunchKeysTest, ACommandsDeadlinesAreLongUnlessItSetsItsTimeout) {
  const auto deadlines = [&](const std::vector<std::string>& sets) {
    const v1::RecoverySpec recovery = Resolved(kCommandJob, sets).recovery();
    return std::vector{recovery.hang_seconds(), recovery.stop_seconds()};
  };
  EXPECT_THAT(deadlines({}), ElementsAre(600, 30));
  EXPECT_THAT(deadlines({"recovery.timeout_seconds=3"}), ElementsAre(3, 30));
  EXPECT_THAT(deadlines({"recovery.timeout_seconds=900"}), ElementsAre(900, 450));
  EXPECT_THAT(deadlines({"recovery={timeout_seconds: 900, hang_seconds: 5, stop_seconds: 0}"}), ElementsAre(5, 0));
  EXPECT_THAT(Refusals(kCommandJob, {"resources.mixed_hardware=true"}),
              ElementsAre(HasSubstr("resources.mixed_hardware: does nothing")));
}

TEST_F(LaunchKeysTest, ACommandLineInOneStringIsRefusedWithItsList) {
  EXPECT_THAT(Refusals("command: python train.py --lr 1e-3"),
              ElementsAre(HasSubstr(R"(write [python, train.py, "--lr", "1e-3"])")));
  EXPECT_THAT(Refusals("command: [a | b]"), ElementsAre(HasSubstr(R"(write [sh, "-c", "a | b"])")));
  folder_.Write("my program", "");
  EXPECT_THAT(Resolved("command: ./my program").command(), ElementsAre("./my program"));
}

TEST_F(LaunchKeysTest, AnArgumentsFileIsAddedOnce) {
  folder_.Write("launch.ini", "[config]\nepoch_size=8\nLR: 1e-3\n");
  EXPECT_THAT(Resolved(StrCat(kCommandJob, "arguments_file: launch.ini")).command(),
              ElementsAre("python", "train.py", "--epoch_size=8", "--lr=1e-3"));
}

TEST_F(LaunchKeysTest, EachMistakeIsRefusedByName) {
  for (const std::string key :
       {"seed", "model.layers", "data.seq_len", "train.steps", "optimizer.lr", "checkpoint.keep_best", "eval.every",
        "fork_from", "profile.steps", "parallel.tensor", "parallel.min_data", "recovery.replay_every"}) {
    EXPECT_THAT(Refusals(kCommandJob, {key + "=1"}),
                ElementsAre(::testing::AllOf(HasSubstr(key.substr(0, key.find('.'))), HasSubstr("does nothing"))));
  }
  for (const std::string key : {"ranks", "work_dir", "arguments_file", "resources.rank_table", "recovery.stop_seconds",
                                "recovery.hang_seconds"}) {
    EXPECT_THAT(Refusals(kSmallJob, {key + "=1"}), ElementsAre(HasSubstr(key + ": is only for a job that runs")));
  }
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {"env.1X=a", "is not a variable's name"},
      {"env={A: [1]}", "env.A: takes one value"},
      {"env={A: 1, A: 2}", "env.A: is given twice"},
      {"env=[A=1]", "takes names and values"},
      {"env.RANK=0", "is set for each rank"},
      {"pass_env=A=1", "pass_env[0]: "},
      {"command=[echo, null]", "put the argument in quotes"},
      {"command=[[a]]", "command[0]: takes one value"},
      {"command=['']", "name the program"},
      {"parallel.data=2", "`ranks` is 1"},
      {"work_dir=/nowhere/at/all", "is not a folder"},
      {"work_dir=s3://bucket/code", "a program cannot open"},
      {"arguments_file=/nowhere/at/all", "arguments_file: "},
      {"resources.hostfile=/nowhere/at/all", "resources.hostfile: "},
      {"resources.pins=[{slot: 0}]", "names no host"},
      {"resources.pins=[{host: a, slot: 1}, {host: a, slot: 1}]", "slot 1 of a is taken by rank 0"},
  };
  for (const auto& [set, expected] : mistakes) {
    EXPECT_THAT(Refusals(kCommandJob, {set}), ElementsAre(HasSubstr(expected))) << set;
  }
}

TEST_F(LaunchKeysTest, AHostfileBecomesPins) {
  const std::string hostfile = StrCat("resources.hostfile=", folder_.Write("hosts", "a slots=2\nb slots=1\n").string());
  EXPECT_EQ(Resolved(kCommandJob, {hostfile}).ranks(), 3);
  EXPECT_THAT(Places(Resolved(kSmallJob, {hostfile, "parallel.data=3"})), ElementsAre("a", "a", "b"));
  EXPECT_THAT(Refusals(kSmallJob, {hostfile, "parallel.data=4"}), ElementsAre(HasSubstr("resources.hostfile: ")));
  EXPECT_THAT(Refusals(kSmallJob, {hostfile, "parallel.data=3", "parallel.min_data=1"}),
              ElementsAre(HasSubstr("pinned by resources.hostfile cannot shrink")));
  EXPECT_THAT(Refusals(kSmallJob, {hostfile, "resources.pins=[{host: a}]"}), ElementsAre(HasSubstr("keep one")));
  EXPECT_THAT(Refusals(kSmallJob, {"resources.pins=[{host: a}, {host: a}]"}),
              ElementsAre(HasSubstr("has 2 places and the job has 1 ranks")));
}

TEST_F(LaunchKeysTest, ARankTableIsHandedOnToACommandAlone) {
  const std::string table = folder_.Write("table.json", kTwoDeviceTable);
  const v1::JobSpec spec = Resolved(kCommandJob, {"resources.hostfile=" + table});
  EXPECT_THAT(Places(spec), ElementsAre("192.0.2.10:5", "192.0.2.10:6"));
  EXPECT_EQ(spec.resources().rank_table(), table);
  EXPECT_FALSE(Resolved(kSmallJob, {"resources.hostfile=" + table, "parallel.data=2"}).resources().has_rank_table());
}

TEST_F(LaunchKeysTest, ReadsAutoProfileAndARemoteOutputDir) {
  EXPECT_FALSE(Resolved(kSmallJob).has_profile());
  const v1::JobSpec spec = Resolved(StrCat(kSmallJob, "parallel: auto\nprofile: {}\noutput_dir: s3://bucket/run/"));
  EXPECT_TRUE(spec.parallel().auto_());
  EXPECT_TRUE(spec.profile().has_first_step() && spec.profile().has_steps());
  EXPECT_EQ(spec.output_dir(), "s3://bucket/run");
  EXPECT_THAT(CheckJob(spec), FailsWith(absl::StatusCode::kInvalidArgument, "parallel.auto"));
  EXPECT_THAT(Refusals(kSmallJob, {"parallel={auto: true, tensor: 2, min_data: 2}"}),
              ElementsAre(HasSubstr("parallel.tensor: is chosen by parallel.auto")));
}

TEST_F(LaunchKeysTest, AForkKeepsTheModelAndMayChangeTheRest) {
  const v1::JobSpec parent = Resolved(kSmallJob);
  const std::string checkpoint = folder_.WriteCheckpoint(parent, 5);
  const std::string text = StrCat(kSmallJob, "name: child\nfork_from: runs/job");
  const v1::JobSpec child = Resolved(text, {"optimizer.lr=0", "data.shuffle=false"});
  EXPECT_EQ(child.fork_from(), checkpoint);
  EXPECT_THAT(Refusals(text, {"model.layers=2"}), ElementsAre(HasSubstr("model.layers was 4 and is now 2")));
  EXPECT_THAT(Refusals(text, {"train.steps=5"}), ElementsAre(HasSubstr("leaves none of train.steps")));
  EXPECT_THAT(Refusals(text, {"name=job"}), ElementsAre(HasSubstr("output_dir: ")));

  std::filesystem::remove_all(checkpoint);
  EXPECT_THAT(Refusals(text), ElementsAre(HasSubstr("fork_from: ")));
  folder_.WriteCheckpoint(child, 7);
  Must(ResolveJob(child));
}

TEST_F(LaunchKeysTest, AForkIsNamedAfterItsParent) {
  const v1::JobSpec parent = Resolved(kSmallJob);
  const std::string checkpoint = folder_.WriteCheckpoint(parent, 5);
  const v1::JobSpec child = Must(ForkJob(parent, checkpoint, 5, 1, {"data.skip=[{first: 80, last: 95}]"}));
  EXPECT_EQ(child.name(), "job-fork-5");
  EXPECT_EQ(child.output_dir(), parent.output_dir() + "-fork-5");
  EXPECT_EQ(child.data().skip_size(), 1);
  EXPECT_EQ(Must(ForkJob(parent, checkpoint, 5, 1, {"name=job2"})).output_dir(), parent.output_dir() + "2");
  folder_.WriteCheckpoint(child, 7);
  EXPECT_THAT(ForkJob(parent, checkpoint, 5, 1, {}), FailsWith(absl::StatusCode::kAlreadyExists, "holds a run"));
  EXPECT_EQ(Must(ForkJob(parent, checkpoint, 5, 2, {})).name(), "job-fork-5-2");
}

}  // namespace
}  // namespace muster
