#include "coordinator/core/transitions.h"

#include "gmock/gmock.h"

namespace muster::coordinator {
namespace {

TEST(TransitionsTest, ACompletedJobChangesOnlyByBeingExtended) {
  for (int event = 0; event <= static_cast<int>(JobEvent::kCancel); ++event) {
    EXPECT_EQ(NextState(v1::JOB_STATE_COMPLETED, static_cast<JobEvent>(event)), std::nullopt) << event;
  }
}

TEST(TransitionsTest, AJobHasAnEndTimeOnlyWhileItIsNotLive) {
  State state{.time = 5};
  Job job;
  Transition(state, job, JobEvent::kEnqueue, "");
  EXPECT_TRUE(job.live());
  Transition(state, job, JobEvent::kPause, "on request");
  EXPECT_EQ(job.status().end_time(), 5);
  Transition(state, job, JobEvent::kEnqueue, "");
  EXPECT_TRUE(job.live());
  EXPECT_THAT(state.decision.bugs, testing::IsEmpty());
}

TEST(TransitionsTest, AnEventThatCannotHappenIsReportedAndChangesNothing) {
  State state{.time = 5};
  Job job;
  Transition(state, job, JobEvent::kEnqueue, "");
  Transition(state, job, JobEvent::kCancel, "on request");
  Transition(state, job, JobEvent::kRun, "too late");
  EXPECT_EQ(job.status().state(), v1::JOB_STATE_CANCELLED);
  EXPECT_EQ(job.status().reason(), "on request");
  EXPECT_THAT(state.decision.bugs, testing::ElementsAre(testing::HasSubstr("JOB_STATE_CANCELLED")));
}

}  // namespace
}  // namespace muster::coordinator
