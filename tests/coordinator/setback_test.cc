// Corruption, loss spikes and silent nodes.
#include "google/protobuf/text_format.h"
#include "tests/coordinator/story.h"

namespace muster::coordinator::model {
namespace {

using testing::Not;
using testing::SizeIs;

class SetbackTest : public Story {
 protected:
  // Every rank reports it. `details` is a Failure as text.
  void FailAll(v1::FailureKind kind, const std::string& details) {
    const int ranks = static_cast<int>(NodesByRank().size());
    for (int rank = 0; rank < ranks; ++rank) {
      FailEngine(Rank(rank), kind);
      ASSERT_TRUE(google::protobuf::TextFormat::MergeFromString(details, Rank(rank).report.mutable_failure()));
    }
    Exchange();
  }
  void Corrupt(const std::string& details) { FailAll(v1::FAILURE_KIND_CORRUPTION, details); }

  // Steps 26 to 35, at 24 samples a step.
  void Spike(int history) {
    RunUntil([&] { return Job().state() == v1::JOB_STATE_RUNNING && Job().step() == 35; });
    FailAll(
        v1::FAILURE_KIND_LOSS_SPIKE,
        absl::StrCat("trusted_step: 23 spike { spike { first_step: 26 last_step: 35 outcome: SPIKE_OUTCOME_LASTING }"
                     " sample_cursor: 840 history: ",
                     history, " }"));
  }

  void FinishSelftest(const std::string& node, const std::string& failure = "") {
    RunUntil([&] { return workers[node].directive.has_selftest(); });
    workers[node].selftest.set_id(workers[node].directive.selftest().id());
    workers[node].selftest.set_failure(failure);
    Exchange();
  }

  v1::NodeState StateOf(const std::string& node) const { return cluster->ViewNode(node).state(); }
  std::vector<std::pair<int64_t, int64_t>> Skips() const {
    std::vector<std::pair<int64_t, int64_t>> skips;
    const v1::JobSpec spec = Must(cluster->Spec(id));
    for (const v1::SampleRange& range : spec.data().skip()) skips.emplace_back(range.first(), range.last());
    return skips;
  }
};

TEST_F(SetbackTest, AFlippedBitCostsItsNodeATestAndASecondOneItsPlace) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  Corrupt("suspects: 1");
  RunFor(3);
  EXPECT_EQ(StateOf("b"), v1::NODE_STATE_QUARANTINED);
  EXPECT_THAT(Job().reason(), HasSubstr("node b is suspected"));
  Restart();
  FinishSelftest("b");
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_CORRUPTION, 1, v1::RESTORED_FROM_REPLICA, 0)));

  Corrupt("suspects: 1");
  StartWorkers({"b"});
  RunFor(3);
  EXPECT_FALSE(workers["b"].directive.has_selftest());
  EXPECT_THAT(Job().reason(), HasSubstr("twice"));
  v1::DrainNodeRequest undo;
  undo.set_node("b");
  undo.set_undo(true);
  Must(cluster->Drain(undo));
  Recover();
}

TEST_F(SetbackTest, ANodeThatFailsItsTestStaysOut) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 }");
  Corrupt("suspects: 0");
  FinishSelftest("a", "1 of 5 checks failed");
  Recover();
  EXPECT_THAT(NodesByRank(), ElementsAre("c", "b"));
  EXPECT_EQ(StateOf("a"), v1::NODE_STATE_DRAINED);
  EXPECT_THAT(cluster->ViewNode("a").reason(), HasSubstr("1 of 5 checks failed"));
}

TEST_F(SetbackTest, WrongWorkAbandonsAllThatIsNotVerified) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 } recovery { snapshot_every: 1 } checkpoint { keep: 9 keep_every: 30 }", 45);
  Corrupt("suspects: 1 trusted_step: 25");
  EXPECT_THAT(ListedSteps(), ElementsAre(10, 20));
  Restart();
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_CORRUPTION, 1, v1::RESTORED_FROM_CHECKPOINT, 25)));
  RunToStep(27);
  EXPECT_THAT(StepsOnDisk(), ElementsAre(10, 20));

  // The state of step 20 is too old to know that it was verified.
  Corrupt("trusted_step: 0");
  Recover();
  EXPECT_EQ(Incidents().back().restored_from(), v1::RESTORED_FROM_CHECKPOINT);
}

TEST_F(SetbackTest, WithNothingVerifiedTheRunStartsAgain) {
  StartWorkers({"a"});
  StartJob("", 25);
  Corrupt("trusted_step: 0");
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_CORRUPTION, -1, v1::RESTORED_FROM_START, 25)));
}

TEST_F(SetbackTest, ALostVerifiedCheckpointStopsTheJobAndRemovesNothing) {
  StartWorkers({"a"});
  StartJob("checkpoint { keep: 1 }", 45);
  Corrupt("trusted_step: 25");
  RunToState(v1::JOB_STATE_FAILED);
  EXPECT_THAT(Job().reason(), HasSubstr("no checkpoint of step 25 or before"));
  EXPECT_THAT(StepsOnDisk(), ElementsAre(40));
}

TEST_F(SetbackTest, ADamagedVerifiedCheckpointLeavesTheLaterOnes) {
  StartWorkers({"a"});
  StartJob("checkpoint { keep: 9 }", 35);
  Folder().checkpoints.begin()->second.damaged = true;
  Corrupt("trusted_step: 15");
  RunToState(v1::JOB_STATE_FAILED);
  EXPECT_THAT(StepsOnDisk(), ElementsAre(10, 20, 30));
}

TEST_F(SetbackTest, AnAbandonedCheckpointStaysForTheJobThatStartsFromIt) {
  StartWorkers({"a"});
  StartJob("checkpoint { keep: 9 }", 35);
  const std::string parent = id;
  Must(TrySubmit(
      absl::StrCat("output_dir: '/runs/fork' fork_from: '", Must(cluster->Checkpoints(id)).back().path(), "'")));
  id = parent;
  Corrupt("trusted_step: 15");
  Recover();
  RunFor(1);
  EXPECT_THAT(StepsOnDisk(), ElementsAre(10, 30));
}

TEST_F(SetbackTest, NoRollbackGoesBehindTheStepThatAJobTookOver) {
  StartWorkers({"a"});
  StartJob("checkpoint { keep: 9 }", 22);
  Must(cluster->Cancel(kAdmin, id));
  RunToState(v1::JOB_STATE_CANCELLED);
  const int64_t taken_over = Job().last_checkpoint_step();
  StartJob("checkpoint { keep: 9 }", 35);
  Corrupt("trusted_step: 0");
  Recover();
  EXPECT_EQ(Incidents().back().step() - Incidents().back().steps_lost(), taken_over);
}

TEST_F(SetbackTest, CorruptionIsUndoneThoughAnotherFailureCameFirst) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }", 15);
  FailEngine(Rank(0), v1::FAILURE_KIND_KILLED);
  FailEngine(Rank(1), v1::FAILURE_KIND_CORRUPTION);
  Rank(1).report.mutable_failure()->set_trusted_step(12);
  Recover();
  EXPECT_EQ(Incidents().back().restored_from(), v1::RESTORED_FROM_CHECKPOINT);
}

TEST_F(SetbackTest, AThirdNodeJudgesBetweenTwoThatDisagree) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 }");
  Corrupt("suspects: [0, 1] trusted_step: 10");
  FinishSelftest("a");
  FinishSelftest("b");
  Recover();
  EXPECT_EQ(Incidents().back().node(), "");
  EXPECT_THAT(NodesByRank(), testing::UnorderedElementsAre("a", "c"));
  Corrupt("suspects: [0, 1] trusted_step: 10");
  Recover();
  EXPECT_EQ(Incidents().back().node(), "a");
  EXPECT_THAT(NodesByRank(), testing::UnorderedElementsAre("b", "c"));
}

TEST_F(SetbackTest, ASpikeThatComesAgainIsSkippedAndThenTwiceAsWidely) {
  StartWorkers({"a"});
  StartJob("checkpoint { keep: 9 } recovery { max_spike_rollbacks: 2 }");
  Spike(7);
  EXPECT_THAT(Skips(), IsEmpty());
  Restart();
  Spike(7);
  EXPECT_THAT(Skips(), ElementsAre(std::pair(23 * 24, 35 * 24 - 1)));
  Spike(8);
  Spike(8);
  EXPECT_THAT(Skips(), ElementsAre(std::pair(23 * 24, 35 * 24 - 1), std::pair(35 * 24, 59 * 24 - 1)));
  Spike(9);
  RunToState(v1::JOB_STATE_FAILED);
  EXPECT_THAT(Job().reason(), HasSubstr("recovery.max_spike_rollbacks (2) is spent"));
  EXPECT_EQ(Job().spikes(0).outcome(), v1::SPIKE_OUTCOME_SKIPPED);
  EXPECT_THAT(Incidents(), testing::Each(testing::Property(&v1::Incident::cause, v1::CAUSE_LOSS_SPIKE)));
}

TEST_F(SetbackTest, ASpikeThatDoesNotComeAgainWasCorruption) {
  StartWorkers({"a"});
  StartJob("checkpoint { keep: 9 }");
  Spike(7);
  RunToStep(37);
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_CORRUPTION, -1, v1::RESTORED_FROM_CHECKPOINT, 15)));
  ASSERT_THAT(Job().spikes(), SizeIs(1));
  EXPECT_EQ(Job().spikes(0).outcome(), v1::SPIKE_OUTCOME_CORRUPTION);
  EXPECT_THAT(Skips(), IsEmpty());
}

TEST_F(SetbackTest, ASilentNodeIsReplacedEarlyAndNotBlamed) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 } recovery { timeout_seconds: 10 }", 40);
  for (int time = 0; time < 6; ++time) {
    const std::string slow = NodesByRank()[1];
    workers[slow].frozen = true;
    EXPECT_LE(RunUntil([&] { return Incidents().size() > time; }), 2.25 + kTickSeconds);
    Recover();
    EXPECT_THAT(Incidents().back(), IsIncident(v1::CAUSE_NODE_SILENT, 1, v1::RESTORED_FROM_REPLICA, 0));
    EXPECT_THAT(NodesByRank(), Not(Contains(slow)));
    workers[slow].frozen = false;
    RunFor(1);
    EXPECT_EQ(StateOf(slow), v1::NODE_STATE_READY);
  }
}

TEST_F(SetbackTest, WithoutAReplicaASilentNodeGetsItsWholeTimeout) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 zero: 1 } recovery { timeout_seconds: 10 }", 40);
  workers["b"].frozen = true;
  EXPECT_GT(RunUntil([&] { return !Incidents().empty(); }), 9);
}

TEST_F(SetbackTest, WithoutASpareASilentNodeGetsItsWholeTimeout) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 min_data: 1 } recovery { timeout_seconds: 10 }", 40);
  workers["b"].frozen = true;
  EXPECT_GT(RunUntil([&] { return !Incidents().empty(); }), 9);
}

}  // namespace
}  // namespace muster::coordinator::model
