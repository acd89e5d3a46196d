// Failures of engines, nodes, links and the coordinator itself.
#include "tests/coordinator/story.h"

namespace muster::coordinator::model {
namespace {

using RecoveryTest = Story;

TEST_F(RecoveryTest, AKilledEngineIsReplacedInTheRoundThatReportsIt) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 }");
  Fail(1, v1::FAILURE_KIND_KILLED);
  EXPECT_EQ(workers["a"].directive.jobs(0).generation().generation(), 2);
  EXPECT_EQ(workers["a"].directive.jobs(0).oldest_usable_generation(), 1);
  EXPECT_THAT(NodesByRank(), ElementsAre("a", "b"));

  Recover();
  ASSERT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_ENGINE_KILLED, 1, v1::RESTORED_FROM_REPLICA, 0)));
  EXPECT_THAT(Incidents()[0].log_tail(), ElementsAre("last words"));
  EXPECT_EQ(Incidents()[0].recovery_ms(), kTickSeconds * 1000);
}

TEST_F(RecoveryTest, AStepThatOnlyTheKilledRankFinishedWasStillUnderWay) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  const int64_t finished = Job().step();
  v1::StepRow& row = workers["b"].rows.emplace_back();
  row.set_sequence(++workers["b"].last_row);
  *row.mutable_generation() = Rank(1).report.generation();
  row.mutable_metrics()->set_step(finished + 1);
  Fail(1, v1::FAILURE_KIND_KILLED);
  ASSERT_EQ(Incidents().at(0).step(), finished + 1);

  Recover();
  ASSERT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_ENGINE_KILLED, 1, v1::RESTORED_FROM_REPLICA, 0)));
  EXPECT_EQ(Incidents()[0].step(), finished);
}

TEST_F(RecoveryTest, AClosedStreamAloneIsNoDeath) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  BreakStream("b");
  FinishRound();
  RunFor(3);
  EXPECT_EQ(Job().generation(), 1);
}

TEST_F(RecoveryTest, AClosedStreamAndAFailedCollectiveAreADeathAtOnce) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 } recovery { timeout_seconds: 60 }");
  workers["a"].alive = false;
  Tick();
  EXPECT_THAT(NodesByRank(), ElementsAre("c", "b"));
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_NODE_LOST, 0, v1::RESTORED_FROM_REPLICA, 0)));
}

TEST_F(RecoveryTest, AFailedCollectiveSaysNothingOfANodeThatJoinedTheJobLater) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 } recovery { timeout_seconds: 60 }");
  workers["a"].alive = false;
  Tick();
  ASSERT_THAT(NodesByRank(), ElementsAre("c", "b"));
  BreakStream("c");
  FinishRound();
  Recover();
  EXPECT_EQ(Job().generation(), 2);
  EXPECT_EQ(Incidents().size(), 1);
}

TEST_F(RecoveryTest, AFailedCollectiveStillCountsAgainstItsNodesInTheNextGeneration) {
  StartWorkers({"a", "b", "c", "d"});
  StartJob("parallel { data: 2 } recovery { timeout_seconds: 60 }");
  workers["a"].alive = false;
  Tick();
  ASSERT_THAT(NodesByRank(), ElementsAre("c", "b"));
  workers["b"].alive = false;
  Tick();
  EXPECT_EQ(Incidents().size(), 2);
}

TEST_F(RecoveryTest, ANewIncarnationIsADeathAtOnceAndTheOldOneIsRefused) {
  StartWorkers({"a"});
  StartJob("recovery { timeout_seconds: 60 }");
  const v1::NodeReport old = workers["a"].Report();
  StartWorkers({"a"});
  EXPECT_EQ(Job().generation(), 2);
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_NODE_LOST, 0, v1::RESTORED_FROM_CHECKPOINT, 5)));

  cluster->Report(1000, old);
  EXPECT_THAT(cluster->Decide().ended_streams,
              ElementsAre(testing::Pair(1000, FailsWith(absl::StatusCode::kAlreadyExists, "newer worker"))));
}

TEST_F(RecoveryTest, ASilentNodeIsReplacedAndCommitsNothingWhenItThaws) {
  StartWorkers({"a", "b"});
  StartJob("", 15);
  // Its shard of step 20 is still unwritten when it freezes.
  disk.shard_error = "Input/output error";
  RunToStep(20);
  workers["a"].frozen = true;
  disk.shard_error.clear();
  EXPECT_LE(RunUntil([&] { return Job().generation() == 2; }), 2);
  Recover();
  EXPECT_EQ(Incidents()[0].cause(), v1::CAUSE_NODE_SILENT);

  workers["a"].frozen = false;
  RunFor(1);
  EXPECT_THAT(ListedSteps(), ElementsAre(10));
  EXPECT_THAT(workers["a"].engines, IsEmpty());
  EXPECT_EQ(cluster->ViewNode("a").state(), v1::NODE_STATE_READY);
}

TEST_F(RecoveryTest, WhileTheStorageHangsARankGoesBackToANodeThatHasSeenItButToNoOther) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 }");
  v1::DrainNodeRequest drain;
  drain.set_node("b");
  Must(cluster->Drain(drain));
  RunToGeneration(2);
  drain.set_undo(true);
  Must(cluster->Drain(drain));
  for (auto& [name, worker] : workers) worker.mount = Mount::kHung;
  StartWorker("c", 1);
  Recover();
  EXPECT_THAT(NodesByRank(), ElementsAre("a", "b"));
}

TEST_F(RecoveryTest, AStalledCoordinatorBlamesNobody) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  now += absl::Minutes(5);
  cluster->SetTime(now);
  FinishRound();
  RunFor(2);
  EXPECT_THAT(Incidents(), IsEmpty());
}

TEST_F(RecoveryTest, SurvivorsKeepTheirSlotsWhileItWaits) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  workers["b"].alive = false;
  RunFor(30);
  EXPECT_EQ(Job().state(), v1::JOB_STATE_RECOVERING);
  EXPECT_THAT(Job().reason(), HasSubstr("node b is gone"));
  EXPECT_EQ(workers["a"].directive.jobs(0).command(), v1::COMMAND_ABORT);
  EXPECT_THAT(NodesByRank(), ElementsAre("a"));

  StartWorkers({"c"});
  Recover();
  ASSERT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_NODE_LOST, 1, v1::RESTORED_FROM_REPLICA, 0)));
  EXPECT_GT(Incidents()[0].phases().place_ms(), 29'000);
}

TEST_F(RecoveryTest, ABuddyServesWhereNoReplicaDoesAndIsReplacedWhenLost) {
  StartWorkers({"a", "b", "c"});
  StartJob("recovery { snapshot_every: 4 }");
  EXPECT_EQ(workers["a"].directive.jobs(0).buddy_address(), workers["b"].info.address());
  EXPECT_THAT(workers["b"].directive.jobs(0).ranks(), IsEmpty());
  workers["b"].alive = false;
  RunToStep(25);
  EXPECT_EQ(Job().last_snapshot_step(), 24);

  workers["a"].alive = false;
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_NODE_LOST, 0, v1::RESTORED_FROM_SNAPSHOT, 1)));
}

TEST_F(RecoveryTest, ASecondFailureDuringRecoveryIsASecondIncident) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  Fail(1, v1::FAILURE_KIND_KILLED);
  Fail(0, v1::FAILURE_KIND_KILLED);
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_ENGINE_KILLED, 1, v1::RESTORED_FROM_SNAPSHOT, 5),
                                       IsIncident(v1::CAUSE_ENGINE_KILLED, 0, v1::RESTORED_FROM_SNAPSHOT, 5)));
}

TEST_F(RecoveryTest, AHangIsBlamedOnTheRankThatTheOthersWaitFor) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 3 }");
  const int pid = Rank(2).report.pid();
  Rank(2).hung = true;
  EXPECT_LE(RunUntil([&] { return Job().generation() == 2; }), 2);
  EXPECT_THAT(workers["c"].directive.jobs(0).kill_pids(), ElementsAre(pid));
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_HANG, 2, v1::RESTORED_FROM_REPLICA, 0)));
}

TEST_F(RecoveryTest, ARankThatIsShortOfACoreGetsLonger) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  Rank(1).hung = true;
  Rank(1).report.set_runnable(true);
  EXPECT_GT(RunUntil([&] { return !Incidents().empty(); }), 5);
}

TEST_F(RecoveryTest, ABrokenLinkKeepsItsEndsApart) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 }");
  broken_links.insert({"a", "b"});
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_BROKEN_LINK, -1, v1::RESTORED_FROM_REPLICA, 0)));
  EXPECT_THAT(NodesByRank(), Contains("c"));
}

TEST_F(RecoveryTest, WithNoSpareItWaitsForTheLinkToHeal) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  broken_links.insert({"a", "b"});
  RunFor(20);
  EXPECT_THAT(Job().reason(), HasSubstr("node a cannot reach node b"));
  broken_links.clear();
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_BROKEN_LINK, -1, v1::RESTORED_FROM_REPLICA, 0)));
}

TEST_F(RecoveryTest, AFailedCollectiveWithNoCulpritBlamesNobody) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  Fail(0, v1::FAILURE_KIND_COLLECTIVE);
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_COLLECTIVE_FAILED, -1, v1::RESTORED_FROM_REPLICA, 0)));
}

TEST_F(RecoveryTest, ASteadilySlowRankIsAWarningWhileItLasts) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  Rank(1).slowness = 3;
  RunToStep(40);
  EXPECT_THAT(Job().warnings(), ElementsAre(HasSubstr("Rank 1 on node b is slow")));
  Rank(1).slowness = 1;
  RunToStep(55);
  EXPECT_THAT(Job().warnings(), IsEmpty());
}

class BudgetTest : public Story {
 protected:
  // Fails the next generation before it takes a step.
  void FailNextAttempt(v1::FailureKind kind) {
    RunUntil([&] { return FindEngine(id, 0) != nullptr && Rank(0).report.phase() == v1::PHASE_CONNECTING; });
    Fail(0, kind);
  }
};

TEST_F(BudgetTest, ASpentBudgetFailsTheJobAndSavesTheSurvivors) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 } recovery { max_program_errors: 0 }");
  Fail(1, v1::FAILURE_KIND_KILLED);
  RunToStep(17);
  Fail(1, v1::FAILURE_KIND_EXITED);
  RunToState(v1::JOB_STATE_FAILED);
  EXPECT_THAT(Job().reason(), HasSubstr("recovery.max_program_errors"));
  EXPECT_EQ(Job().last_checkpoint_step(), 17);

  Must(cluster->Resume(kAdmin, id));
  RunToStep(20);
  EXPECT_EQ(store.jobs[id].record.budgets().program_errors(), 0);
}

TEST_F(BudgetTest, ThreeErrorsWithNoNewStepEndTheJobButKillsDoNot) {
  StartWorkers({"a"});
  StartJob("");
  Fail(0, v1::FAILURE_KIND_ERROR);
  for (int kill = 0; kill < 4; ++kill) {
    FailNextAttempt(v1::FAILURE_KIND_KILLED);
    EXPECT_THAT(Job().reason(), HasSubstr("backing off"));
  }
  for (int error = 0; error < 3; ++error) FailNextAttempt(v1::FAILURE_KIND_ERROR);
  RunToState(v1::JOB_STATE_FAILED);
  EXPECT_THAT(Job().reason(), HasSubstr("3 attempts in a row made no new step"));
  EXPECT_EQ(Incidents().size(), 8);
}

TEST_F(BudgetTest, AQuarantinedNodeIsUsedOnlyWhenNoOtherCanBe) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  for (int kill = 0; kill < 3; ++kill) {
    Fail(1, v1::FAILURE_KIND_KILLED);
    RunToStep(Job().step() + 2);
  }
  EXPECT_EQ(cluster->ViewNode("b").state(), v1::NODE_STATE_QUARANTINED);
  EXPECT_THAT(NodesByRank(), ElementsAre("a", "b"));

  StartWorkers({"c"});
  Fail(1, v1::FAILURE_KIND_KILLED);
  EXPECT_THAT(NodesByRank(), ElementsAre("a", "c"));
}

using RestartTest = Story;

TEST_F(RestartTest, AdoptsRunningRanksAndWhatTheyDidMeanwhile) {
  StartWorkers({"a", "b"});
  StartJob("parallel { data: 2 }");
  KillCoordinator();
  RunFor(5);
  StartCoordinator();
  RunToStep(45);
  EXPECT_EQ(Job().generation(), 1);
  EXPECT_THAT(Incidents(), IsEmpty());
  EXPECT_EQ(store.jobs[id].Steps(), StepsUpTo(45));
  EXPECT_THAT(ListedSteps(), Contains(40));
}

TEST_F(RestartTest, CallsNobodyDeadDuringTheGracePeriod) {
  StartWorkers({"a", "b", "c"});
  StartJob("parallel { data: 2 }");
  KillCoordinator();
  workers["b"].alive = false;
  StartCoordinator();
  EXPECT_GE(RunUntil([&] { return !Incidents().empty(); }), 3);
  Recover();
  EXPECT_THAT(Incidents(), ElementsAre(IsIncident(v1::CAUSE_NODE_SILENT, 1, v1::RESTORED_FROM_REPLICA, 0)));
}

TEST_F(RestartTest, AnOldBackupGoesAboveTheGenerationsThatWorkersHaveSeen) {
  StartWorkers({"a", "b"});
  StartJob("train { steps: 80 } parallel { data: 2 }");
  const MemoryStore backup = store;
  for (int kill = 0; kill < 2; ++kill) {
    Fail(1, v1::FAILURE_KIND_KILLED);
    RunToStep(Job().step() + 10);
  }
  Exchange();
  KillCoordinator();
  store = backup;
  StartCoordinator();
  RunToGeneration(2);
  EXPECT_EQ(Job().generation(), 4);
  EXPECT_EQ(Rank(0).report.restored_from(), v1::RESTORED_FROM_REPLICA);
  RunToState(v1::JOB_STATE_COMPLETED);
  EXPECT_THAT(StepsOnDisk(), ElementsAre(70, 80));
  EXPECT_EQ(Folder().metrics, StepsUpTo(80));
}

TEST_F(RestartTest, AnOldBackupOfTheSameGenerationCostsNoRestartAndNoRowOfTheFile) {
  StartWorkers({"a"});
  StartJob("train { steps: 80 }");
  const MemoryStore backup = store;
  RunToStep(45);
  Exchange();
  KillCoordinator();
  store = backup;
  StartCoordinator();
  // The next step is a long time coming.
  for (int round = 0; round < 5; ++round) Exchange();
  RunToState(v1::JOB_STATE_COMPLETED);
  EXPECT_EQ(Job().generation(), 1);
  EXPECT_THAT(StepsOnDisk(), ElementsAre(70, 80));
  EXPECT_EQ(Folder().metrics, StepsUpTo(80));
}

TEST_F(RestartTest, RanksOfAnUnknownJobLiveUntilTheGracePeriodEnds) {
  StartWorkers({"a"});
  StartJob("");
  KillCoordinator();
  store = {};
  StartCoordinator();
  RunFor(2);
  EXPECT_NE(FindEngine(id, 0), nullptr);
  RunFor(2);
  EXPECT_EQ(FindEngine(id, 0), nullptr);
}

}  // namespace
}  // namespace muster::coordinator::model
