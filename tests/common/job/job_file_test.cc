#include "common/job/job_file.h"

#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/json.h"
#include "common/job/check.h"
#include "common/job/keys/keys.h"
#include "common/rpc/channel.h"
#include "gmock/gmock.h"
#include "tests/support/small_job.h"

namespace muster {
namespace {

using absl::StrCat;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class JobFileTest : public ::testing::Test {
 protected:
  absl::StatusOr<v1::JobSpec> LoadText(std::string_view text, const std::vector<std::string>& sets = {}) {
    folder_.Write("job.yaml", text);
    return folder_.Load(sets);
  }

  std::vector<std::string> FaultsOf(std::string_view text, const std::vector<std::string>& sets = {}) {
    const absl::Status status = LoadText(text, sets).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    return absl::StrSplit(status.message(), '\n');
  }

  std::string Inside(const std::string& name) const { return std::filesystem::canonical(folder_.path()) / name; }

  SmallJobFolder folder_;
};

TEST_F(JobFileTest, WritesOutDefaultsAndKeepsAnExplicitZero) {
  const v1::JobSpec spec = Must(folder_.Load({"optimizer.lr=0"}));
  EXPECT_EQ(spec.name(), "job");
  EXPECT_EQ(spec.output_dir(), Inside("runs/job"));
  EXPECT_EQ(spec.optimizer().lr(), 0);
  EXPECT_EQ(spec.optimizer().beta2(), 0.95);
  EXPECT_EQ(spec.model().vocab(), 257);
  EXPECT_TRUE(spec.has_seed() && spec.recovery().has_timeout_seconds() && spec.data().chat().has_template_());
  EXPECT_FALSE(spec.model().has_moe() || spec.model().has_rope_scaling() || spec.train().has_loss_scale());
  EXPECT_FALSE(spec.parallel().has_zero_group() || spec.parallel().has_virtual_stages() ||
               spec.recovery().has_snapshot_every() || spec.optimizer().has_decay_steps());
}

TEST_F(JobFileTest, SomeDefaultsFollowOtherKeys) {
  const v1::JobSpec spec = Must(folder_.Load({"optimizer.type=lamb", "train.precision=fp16"}));
  EXPECT_EQ(spec.optimizer().beta2(), 0.999);
  EXPECT_EQ(spec.optimizer().eps(), 1e-6);
  EXPECT_TRUE(spec.train().loss_scale().has_initial());
}

TEST_F(JobFileTest, VariablesKeepTheirTypes) {
  const v1::JobSpec spec = Must(folder_.Load(
      {"data.chat.variables={think: False, quoted: 'false', n: 3, text: '3', gone: 1, more: [null, {x: 1e-7}, {}]}",
       "data.chat.variables.effort=no_think", "data.chat.variables.gone=null"}));
  EXPECT_THAT(ToJson(spec), HasSubstr(R"("variables":{"effort":"no_think","more":[null,{"x":1e-07},{}],"n":3,)"
                                      R"("quoted":"false","text":"3","think":false})"));
  v1::JobSpec read;
  Must(FromJson(ToJson(spec), &read));
  EXPECT_EQ(ToJson(Must(ResolveJob(read))), ToJson(spec));
  EXPECT_EQ(ToJson(Must(LoadText(ToYaml(spec)))), ToJson(spec));
  EXPECT_THAT(FaultsOf(kSmallJob, {"data.chat.variables=[1]"}), ElementsAre(HasSubstr("takes names and values")));
}

TEST_F(JobFileTest, ConversationsAreCutOnlyIfTheJobGivesALength) {
  EXPECT_TRUE(Must(folder_.Load()).data().chat().truncate());
  const v1::JobSpec spec = Must(folder_.Load({"data.seq_len=null"}));
  EXPECT_FALSE(spec.data().chat().truncate());
  EXPECT_FALSE(Must(ResolveJob(spec)).data().chat().truncate());
}

TEST_F(JobFileTest, AResolvedJobResolvesAndLoadsToItself) {
  const v1::JobSpec spec =
      Must(folder_.Load({"name=no: #1 \"名\"", "data.skip=[{first: 1, last: 2}, {first: 5, last: 5}]",
                         "data.chat.user={content}\n\x01", "data.column=null ", "optimizer.lr=0.00012345678901234567",
                         "seed=18446744073709551615", "model.moe.experts=2"}));
  EXPECT_EQ(ToJson(Must(ResolveJob(spec))), ToJson(spec));
  EXPECT_EQ(ToJson(Must(LoadText(ToYaml(spec)))), ToJson(spec));
  EXPECT_EQ(ToJson(Must(LoadText(ToJson(spec)))), ToJson(spec));
}

TEST_F(JobFileTest, ReadsWhatPeopleWrite) {
  const v1::JobSpec spec = Must(
      LoadText("\uFEFF---\r\nmodel: {family: LLaMA, layers: 4, hidden: &width 48, heads: '6', ffn: *width}\r\n"
               "data:\r\n  train: input.txt  # one file\r\n  shuffle: False\r\n  eval:\r\n"
               "checkpoint: {every: 1_000, keep: 3.0}\r\nparallel: {schedule: zero-bubble}\r\ntrain: {steps: 1e8}"));
  EXPECT_EQ(spec.model().ffn(), 48);
  EXPECT_THAT(spec.data().train(), ElementsAre(Inside("input.txt")));
  EXPECT_FALSE(spec.data().shuffle());
  EXPECT_EQ(spec.checkpoint().every(), 1000);
  EXPECT_EQ(spec.checkpoint().keep(), 3);
  EXPECT_EQ(spec.parallel().schedule(), v1::SCHEDULE_ZERO_BUBBLE);
  EXPECT_EQ(spec.train().steps(), 100'000'000);
}

TEST_F(JobFileTest, ReadsJsonWithTabsAndEscapes) {
  const v1::JobSpec spec = Must(LoadText(
      "{\n\t\"name\":\"\\ud83d\\ude00\\u00e9\\/\\\\ud83d\",\n\t\"model\":{\"layers\":1,\"hidden\":8,\"heads\":2},\n"
      "\t\"data\":{\n\t\t\"train\":[\"input.txt\"]\n\t},\"train\":{\"steps\":1,\"epochs\":null}\n}"));
  EXPECT_EQ(spec.name(), "😀é/\\ud83d");
}

TEST_F(JobFileTest, SlashesInAValueAreNoComment) {
  const v1::JobSpec spec = Must(LoadText("{\"command\": [\"a\\\" // b\", 'c // d', //e],\n\"ranks\": 2} // f"));
  EXPECT_THAT(spec.command(), ElementsAre("a\" // b", "c // d", "//e"));
}

TEST_F(JobFileTest, PathsStartAtTheFileOrAtTheCurrentFolder) {
  EXPECT_EQ(Must(LoadText(StrCat(kSmallJob, "output_dir: a/../out/"))).output_dir(), Inside("out"));
  EXPECT_EQ(Must(folder_.Load({"output_dir=elsewhere"})).output_dir(), std::filesystem::current_path() / "elsewhere");
  EXPECT_EQ(Must(folder_.Load({"output_dir=~/runs"})).output_dir(), (HomeFolder() / "runs").lexically_normal());
  EXPECT_EQ(Must(LoadText(kSmallJob, {"name=../../up"})).output_dir(), Inside("runs/.._.._up"));
  EXPECT_THAT(FaultsOf(StrCat(kSmallJob, "output_dir: input.txt/out")), ElementsAre(HasSubstr("input.txt is a file")));
}

TEST_F(JobFileTest, SetReachesListsAndUnsetsKeys) {
  const std::string other = folder_.Write("other.txt", "b");
  const v1::JobSpec spec =
      Must(folder_.Load({"data.train[1]=" + other, "data.train.2=" + other, "data.train[0]=null", "train.steps=null",
                         "train.epochs=1.5", "parallel={pipeline: 2}", "parallel.stage_layers=[1, 2]",
                         "parallel.stage_layers[1]=3", "model.moe.top_k=null"}));
  EXPECT_THAT(spec.data().train(), ElementsAre(other, other));
  EXPECT_FALSE(spec.train().has_steps() || spec.model().has_moe());
  EXPECT_THAT(spec.parallel().stage_layers(), ElementsAre(1, 3));
}

TEST_F(JobFileTest, ABadSetIsNamed) {
  EXPECT_THAT(FaultsOf(kSmallJob, {"seed", "data.eval[3]=x", "name.first=x", "trian.steps=5", "optimizer.lr=fast"}),
              ElementsAre(HasSubstr("--set seed: write KEY=VALUE"), HasSubstr("--set data.eval[3]: the list has no"),
                          HasSubstr("--set name.first: name is one value"),
                          HasSubstr("--set trian: unknown key; did you mean train?"),
                          HasSubstr("--set optimizer.lr: \"fast\" is not a number")));
}

TEST_F(JobFileTest, ReportsEveryFaultInTheOrderOfTheFile) {
  EXPECT_THAT(
      FaultsOf("model: {layers: 4, hidden: 48, heads: 6, kv_heads: 4, dropuot: 0.1}\n"
               "data:\n"
               "  train:\n"
               "    - input.txt\n"
               "    - missing.txt\n"
               "train:\n"
               "  steps: 10\n"
               "  lr: 0.1\n"
               "  precision: fp8\n"
               "parallel: {pipeline: 5, zero: 4}\n"
               "seed: 1\n"
               "seed: 2\n"),
      ElementsAre(HasSubstr("job.yaml:1: model.dropuot: unknown key; did you mean model.dropout?"),
                  HasSubstr("job.yaml:1: model.kv_heads: 4 does not divide"), HasSubstr("job.yaml:5: data.train[1]: "),
                  HasSubstr("job.yaml:8: train.lr: unknown key; did you mean optimizer.lr?"),
                  HasSubstr("job.yaml:9: train.precision: \"fp8\" is not a choice; use fp32, bf16, fp16 or auto"),
                  HasSubstr("job.yaml:10: parallel.zero: 4 is out of range; it must be at least 0 and at most 3"),
                  HasSubstr("job.yaml:10: parallel.pipeline: 5 stages are more than model.layers (4)"),
                  HasSubstr("job.yaml:12: seed: is given twice, first on line 11")));
}

TEST_F(JobFileTest, OneMistakeMakesOneFault) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> mistakes = {
      {{"model.heads=six", "parallel.tensor=2"}, "\"six\" is not a number"},
      {{"model.heads=0"}, "must be at least 1"},
      {{"model.heads=5"}, "5 does not divide model.hidden"},
      {{"model.hidden=null"}, "model.hidden: is missing"},
      {{"model.layers=null", "model.num_layers=4"}, "did you mean model.layers?"},
      {{"model={prest: pangu-2.6b}"}, "did you mean model.preset?"},
      {{"model={preset: pangu-3b}"}, "is not a preset"},
      {{"model={from: /nowhere/at/all}"}, "model.from: "},
      {{"model=big"}, "takes keys and values"},
      {{"model.family=lama", "parallel.expert=2", "parallel.data=2"}, "is not a choice"},
      {{"data.tokenizer=/nowhere/at/all", "parallel.tensor=2"}, "data.tokenizer: "},
      {{"data.train=[[a]]", "data.weights=[1]"}, "takes one value, not a list"},
      {{"train.steps=2.5"}, "not a whole number"},
      {{"train.steps=1.000"}, "units or thousands"},
      {{"train.steps=1,000"}, "no unit or comma"},
      {{"train.micro_batch=3e9"}, "at most 2147483647"},
      {{"seed=-1"}, "is negative"},
      {{"optimizer.lr=nan", "optimizer.min_lr=0.5"}, "not a finite number"},
      {{"parallel.data=0", "parallel.zero=1", "parallel.zero_group=2"}, "parallel.data: 0 is out of range"},
      {{"parallel.sequence=2"}, "use true or false"},
      {{"output_dir=gs://bucket/run"}, "is a URL"},
      {{"output_dir=s3://bucket/../run"}, "output_dir: "},
      {{"profile.first_step=11"}, "after the last step (10)"},
      {{"name=caf\xE9"}, "not UTF-8"},
      {{"eval.colour=red"}, "the keys here are every, max_rows"},
  };
  for (const auto& [sets, expected] : mistakes)
    EXPECT_THAT(FaultsOf(kSmallJob, sets), ElementsAre(HasSubstr(expected)));
}

TEST_F(JobFileTest, SaysWhyAFileIsNoJob) {
  const std::vector<std::pair<std::string, std::string>> files = {
      {"# nothing\n", "is empty"},
      {"- a\n- b\n", "is not a job file"},
      {"model:\n\tlayers: 2\n", "job.yaml:2: is indented with a tab"},
      {StrCat("```yaml\n", kSmallJob, "```\n"), "job.yaml:1: is a Markdown fence"},
      {StrCat("seed:\u00A01\n", kSmallJob), "job.yaml:1: has a no-break space"},
      {"seed: 1\nmodel: {layers: 2\n", "not valid YAML"},
      {StrCat(kSmallJob, "---\nseed: 1\n"), "job.yaml:5: more follows"},
      {"{}, {}", "job.yaml:1: "},
      {"model: !include other.yaml\n", "the tag !include"},
      {"a: &a [*a]\n", "inside its own anchor"},
      {"a: " + std::string(5000, '[') + std::string(5000, ']'), "job.yaml:1: "},
      {std::string(5 << 20, '#'), "is larger than"},
  };
  for (const auto& [text, expected] : files) EXPECT_THAT(FaultsOf(text), ElementsAre(HasSubstr(expected)));
  EXPECT_THAT(LoadJobFile(folder_ / "none.yaml", {}), FailsWith(absl::StatusCode::kInvalidArgument, "none.yaml"));
}

TEST_F(JobFileTest, AliasesCannotExpandWithoutBound) {
  std::string text = StrCat("k0: &k0 ", std::string(10'000, 'x'), "\n");
  for (int level = 1; level < 12; ++level) {
    absl::StrAppend(&text, "k", level, ": &k", level, " [");
    for (int copy = 0; copy < 10; ++copy) absl::StrAppend(&text, "*k", level - 1, ", ");
    text += "x]\n";
  }
  EXPECT_THAT(FaultsOf(text), ElementsAre(HasSubstr("aliases expand to too much")));
}

TEST_F(JobFileTest, ADamagedFileLoadsOrIsRefused) {
  constexpr std::string_view kNoise = "{}[],:-&*!#|>'\"\n 09e_?%";
  std::mt19937 random(7);
  for (int round = 0; round < 300; ++round) {
    std::string text(kSmallJob);
    for (int edit = 0; edit <= round % 3; ++edit) text[random() % text.size()] = kNoise[random() % kNoise.size()];
    const absl::Status status = LoadText(text).status();
    EXPECT_TRUE(status.ok() ||
                (absl::IsInvalidArgument(status) && status.message().find("job.yaml") != std::string::npos))
        << text << status;
  }
}

TEST_F(JobFileTest, ASpecFromAProgramIsCheckedBeforeItIsUsed) {
  v1::JobSpec spec = Must(folder_.Load());
  spec.mutable_model()->set_heads(0);
  spec.mutable_data()->set_train(0, "input.txt");
  EXPECT_EQ(ResolveJob(spec).status().message(),
            "model.heads: 0 is out of range; it must be at least 1 and at most 4096\n"
            "data.train[0]: input.txt is not an absolute path");
}

TEST_F(JobFileTest, AmendsOnlyTheLayout) {
  const v1::JobSpec spec = Must(folder_.Load({"parallel.pipeline=2"}));
  const v1::ParallelSpec layout = Must(AmendLayout(spec, {"parallel.data=3"}));
  EXPECT_EQ(layout.data(), 3);
  EXPECT_EQ(layout.pipeline(), 2);
  EXPECT_THAT(AmendLayout(spec, {"parallel.tensor=4"}), FailsWith(absl::StatusCode::kInvalidArgument, "model.heads"));
  EXPECT_THAT(AmendLayout(spec, {"seed=1"}), FailsWith(absl::StatusCode::kInvalidArgument, "`parallel.`"));
}

TEST_F(JobFileTest, InferenceReadsTextAsTheCheckpointsRunDid) {
  const v1::JobSpec trained =
      Must(folder_.Load({"data.column=body", "data.eod_id=10", "data.reset_documents=true", "data.chat.template=llama3",
                         "train.precision=bf16", "parallel.pipeline=2"}));
  const std::string checkpoint = folder_.WriteCheckpoint(trained, 5);
  std::filesystem::remove(folder_ / "input.txt");
  const std::string valid = folder_.Write("valid.txt", "b");
  const v1::JobSpec spec = Must(ResolveForInference({.weights = trained.output_dir(), .eval_files = {valid}}));
  EXPECT_EQ(spec.model().from(), checkpoint);
  v1::DataSpec data = trained.data();
  data.clear_train();
  data.add_eval(valid);
  EXPECT_EQ(ToJson(spec.data()), ToJson(data));
  EXPECT_EQ(spec.train().precision(), v1::PRECISION_AUTO);
  EXPECT_EQ(spec.parallel().pipeline(), 1);
  EXPECT_FALSE(spec.resources().has_threads_per_rank());

  EXPECT_EQ(Must(ResolveForInference({.weights = checkpoint, .sets = {"data.seq_len=40"}})).data().seq_len(), 40);
  EXPECT_THAT(ResolveForInference({.weights = checkpoint, .sets = {"data.shuffle=false"}}),
              FailsWith(absl::StatusCode::kInvalidArgument, "can set only"));
}

TEST_F(JobFileTest, AnOutputDirContinuesOnlyItsOwnRun) {
  const v1::JobSpec other = Must(folder_.Load({"seed=2"}));
  Must(CheckOutputDirContinues(other));
  const v1::JobSpec spec = Must(folder_.Load());
  folder_.WriteCheckpoint(spec, 5);
  folder_.Write(folder_.WriteCheckpoint(spec, 10) / kManifestFile, "damaged");
  Must(CheckOutputDirContinues(spec));
  EXPECT_THAT(CheckOutputDirContinues(other), FailsWith(absl::StatusCode::kFailedPrecondition, "seed was 1234"));
}

TEST_F(JobFileTest, RemoteInputsAreCheckedInTheCallersMirror) {
  const std::vector<std::string> sets = {"data.train=[s3://bucket/input.txt]"};
  EXPECT_THAT(folder_.Load(sets), FailsWith(absl::StatusCode::kInvalidArgument, "out of this program's reach"));
  const MirrorFetcher absent = [](std::string_view url, RemoteInput input, MirrorExtent extent,
                                  std::string_view /*hub_token*/) -> absl::StatusOr<std::string> {
    EXPECT_EQ(url, "s3://bucket/input.txt");
    EXPECT_EQ(input, RemoteInput::kData);
    EXPECT_EQ(extent, MirrorExtent::kForCheck);
    return absl::InvalidArgumentError("the bucket is empty");
  };
  EXPECT_THAT(LoadJobFile(folder_ / "job.yaml", sets, absent),
              FailsWith(absl::StatusCode::kInvalidArgument, "data.train[0]: the bucket is empty"));
}

TEST_F(JobFileTest, AStoredJobNamesACommitOfTheHub) {
  v1::JobSpec spec = Must(folder_.Load({}));
  spec.mutable_data()->set_train(0, "hf://datasets/lab/texts@main/a.txt");
  EXPECT_THAT(CheckJob(spec), FailsWith(absl::StatusCode::kInvalidArgument, "names no commit"));
  spec.mutable_data()->set_train(0, "hf://datasets/lab/texts@" + std::string(40, 'a') + "/a.txt");
  EXPECT_TRUE(CheckJob(spec).ok());
  spec.set_output_dir("hf://lab/tuned");
  EXPECT_THAT(CheckJob(spec), FailsWith(absl::StatusCode::kInvalidArgument, "output_dir: "));
}

}  // namespace
}  // namespace muster
