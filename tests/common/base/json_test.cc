#include "common/base/json.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <string>

#include "gmock/gmock.h"
#include "muster/v1/client.pb.h"
#include "tests/support/scratch.h"

namespace muster {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

template <typename Message>
Message ThroughJson(const Message& message) {
  Message copy;
  Must(FromJson(ToJson(message, JsonStyle::kIndented), &copy));
  return copy;
}

TEST(JsonTest, PrintsZerosAndLeavesOutWhatIsUnset) {
  v1::StepMetrics metrics;
  metrics.set_step(9007199254740993);
  EXPECT_THAT(ToJson(metrics), HasSubstr(R"({"step":9007199254740993,"loss_scale":0.0,"overflow":false,)"));
  EXPECT_THAT(ToJson(metrics), HasSubstr(R"("expert_tokens":[])"));
  EXPECT_THAT(ToJson(metrics), Not(HasSubstr("eval_loss")));
  metrics.set_eval_loss(0);
  EXPECT_TRUE(ThroughJson(metrics).has_eval_loss());
}

TEST(JsonTest, AMapIsAnObjectInSortedOrder) {
  v1::Node node;
  EXPECT_THAT(ToJson(node), HasSubstr(R"("labels":{})"));
  for (const char* name : {"zone", "gpu", "rack", "a\"b"}) (*node.mutable_labels())[name] = "1";
  EXPECT_THAT(ToJson(ThroughJson(node)), HasSubstr(R"("labels":{"a\"b":"1","gpu":"1","rack":"1","zone":"1"})"));
  EXPECT_THAT(FromJson(R"({"labels": {"gpu": 1}})", &node), FailsWith(absl::StatusCode::kInvalidArgument, "gpu"));
}

TEST(JsonTest, EveryFiniteDoubleKeepsItsBits) {
  std::mt19937_64 random(1);
  v1::DataSpec data;
  for (const double edge : {-0.0, 5e-324, 1.7976931348623157e308, 0.1, 1e22, 1e23}) data.add_weights(edge);
  while (data.weights_size() < 5000) {
    if (const auto number = std::bit_cast<double>(random()); std::isfinite(number)) data.add_weights(number);
  }
  EXPECT_TRUE(ThroughJson(data).SerializeAsString() == data.SerializeAsString());
}

TEST(JsonTest, NonFiniteNumbersAreNull) {
  v1::StepMetrics metrics;
  metrics.set_grad_norm(std::numeric_limits<double>::infinity());
  EXPECT_THAT(ToJson(metrics), HasSubstr(R"("grad_norm":null)"));
  EXPECT_TRUE(std::isnan(ThroughJson(metrics).grad_norm()));
}

TEST(JsonTest, EnumsAreSpeltAsUsersSpellThem) {
  EXPECT_EQ(EnumName(v1::SCHEDULE_1F1B), "1f1b");
  EXPECT_EQ(EnumName(v1::DECAY_FROM_WARMUP_END), "warmup_end");
  EXPECT_EQ(EnumName(v1::JOB_STATE_RUNNING), "RUNNING");
  EXPECT_EQ(EnumName(v1::CAUSE_UNSPECIFIED), "");
}

TEST(JsonTest, NestedMessagesComeBackWhole) {
  v1::Job job;
  job.set_name("a \"name\"\n名");
  job.set_state(static_cast<v1::JobState>(77));
  job.add_incidents()->set_rank(-1);
  job.add_incidents()->set_cause(v1::CAUSE_HANG);
  job.mutable_parallel()->set_zero(0);
  EXPECT_EQ(ThroughJson(job).SerializeAsString(), job.SerializeAsString());
  v1::JobSpec spec;
  spec.set_seed(std::numeric_limits<uint64_t>::max());
  EXPECT_EQ(ThroughJson(spec).seed(), spec.seed());
}

TEST(JsonTest, BytesThatAreNotUtf8AreReplaced) {
  v1::Job job;
  job.set_name("a\xFFz");
  EXPECT_EQ(ThroughJson(job).name(), "a\uFFFDz");
}

TEST(JsonTest, RefusesWhatItDidNotWrite) {
  const auto refuses = [](const std::string& json, const std::string& text) {
    v1::JobSpec spec;
    EXPECT_THAT(FromJson(json, &spec), FailsWith(absl::StatusCode::kInvalidArgument, text));
  };
  refuses(R"({"model": {"colour": 1}})", "model: unknown key 'colour'");
  refuses(R"({"model": {"layers": 4294967297}})", "model: layers: 4294967297 is not");
  refuses(R"({"model": {"layers": 1.5}})", "1.5 is not");
  refuses(R"({"seed": -1})", "seed: -1 is not");
  refuses(R"({"data": {"train": "a"}})", "expected a list");
  refuses(R"({"seed": 1e999})", "not valid JSON");
  refuses("{", "not valid JSON");
  refuses(std::string(10000, '[') + std::string(10000, ']'), "nested too deeply");
}

}  // namespace
}  // namespace muster
