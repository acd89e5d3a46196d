// What `muster` does when calls fail at moments that a real coordinator cannot be made to choose.
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "common/rpc/channel.h"
#include "gmock/gmock.h"
#include "muster/v1/client.grpc.pb.h"
#include "tests/client/muster_program.h"
#include "tests/support/small_job.h"

namespace muster::client {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::SizeIs;

// Job 7 runs, is out of reach for two calls, and then stands in its last state.
class ShakyCoordinator : public v1::ClientService::Service {
 public:
  std::atomic<v1::JobState> last_state = v1::JOB_STATE_COMPLETED;
  std::atomic<int> exit_status = 0;

  std::vector<std::string> request_ids() {
    const std::lock_guard lock(mutex_);
    return request_ids_;
  }

 private:
  static grpc::Status Away() { return {grpc::StatusCode::UNAVAILABLE, "away"}; }

  grpc::Status SubmitJobs(grpc::ServerContext* context, const v1::SubmitJobsRequest* request,
                          v1::ListJobsResponse* list) override {
    if (grpc::Status token = CheckToken(*context, "secret"); !token.ok()) return token;
    const std::lock_guard lock(mutex_);
    request_ids_.push_back(request->jobs(0).request_id());
    list->add_jobs()->set_id("7");
    return request_ids_.size() < 3 ? Away() : grpc::Status::OK;
  }

  grpc::Status GetJob(grpc::ServerContext* /*context*/, const v1::JobRequest* /*request*/, v1::Job* job) override {
    const int call = ++get_calls_;
    job->set_id("7");
    job->set_state(call == 1 ? v1::JOB_STATE_RUNNING : last_state.load());
    job->set_exit_status(exit_status);
    v1::Incident* incident = job->add_incidents();
    incident->set_rank(3);
    incident->add_log_tail("out of memory\033[2J");
    return call == 2 || call == 3 ? Away() : grpc::Status::OK;
  }

  grpc::Status ListEvents(grpc::ServerContext* /*context*/, const v1::ListEventsRequest* /*request*/,
                          v1::ListEventsResponse* /*events*/) override {
    return grpc::Status::OK;
  }

  grpc::Status Backup(grpc::ServerContext* /*context*/, const v1::BackupRequest* /*request*/,
                      grpc::ServerWriter<v1::BackupChunk>* writer) override {
    v1::BackupChunk chunk;
    chunk.set_data("half");
    writer->Write(chunk);
    return Away();
  }

  grpc::Status ListNodes(grpc::ServerContext* context, const v1::ListNodesRequest* /*request*/,
                         v1::ListNodesResponse* list) override {
    if (grpc::Status token = CheckToken(*context, "secret"); !token.ok()) return token;
    const int call = ++node_calls_;
    if (call == 1) return {grpc::StatusCode::UNAVAILABLE, "the coordinator cannot store its state"};
    if (call == 2) return {grpc::StatusCode::RESOURCE_EXHAUSTED, "the token 'a' makes too many calls"};
    list->add_nodes()->set_state(v1::NODE_STATE_READY);
    return grpc::Status::OK;
  }

  std::mutex mutex_;
  std::atomic<int> node_calls_ = 0;
  std::vector<std::string> request_ids_;
  std::atomic<int> get_calls_ = 0;
};

class OutageTest : public ::testing::Test {
 protected:
  OutageTest() { folder_.Write("token", "secret"); }

  SmallJobFolder folder_;
  ShakyCoordinator coordinator_;
  RunningServer server_ = Must(StartServer("unix:" + (folder_ / "socket").string(), {&coordinator_}));
};

TEST_F(OutageTest, SubmitRetriesWithOneRequestIdAndPrintsTheIdAlone) {
  EXPECT_EQ(RunMuster(folder_, {"submit", folder_ / "job.yaml"}).out, "7\n");
  const std::vector<std::string> ids = coordinator_.request_ids();
  ASSERT_THAT(ids, SizeIs(3));
  EXPECT_THAT(ids, Each(ids[0]));
  EXPECT_EQ(RunMuster(folder_, {"submit", folder_ / "job.yaml"}).status, 0);
  EXPECT_NE(coordinator_.request_ids().back(), ids[0]);
}

TEST_F(OutageTest, AWrongTokenIsNamedAndNotRetried) {
  EXPECT_THAT(RunMuster(folder_, {"submit", folder_ / "job.yaml", "--token-file", folder_.Write("old.token", "stale")}),
              ExitsWith(1, "refuses the token in " + (folder_ / "old.token").string()));
}

TEST_F(OutageTest, WaitRidesItOut) {
  const MusterResult result = RunMuster(folder_, {"wait", "7", "--json"});
  EXPECT_EQ(result.status, 0);
  EXPECT_THAT(result.out, HasSubstr(R"("state": "COMPLETED")"));
  EXPECT_THAT(result.err, HasSubstr("Trying again: no coordinator answers at"));
}

TEST_F(OutageTest, AFullDiskAndTheRateLimitAreNamedAndRiddenOut) {
  const MusterResult result = RunMuster(folder_, {"nodes", "--wait", "1"});
  EXPECT_EQ(result.status, 0) << result.err;
  EXPECT_THAT(result.err, HasSubstr("Trying again: the coordinator cannot store its state."));
}

TEST_F(OutageTest, WaitShowsWhyAJobFailed) {
  coordinator_.last_state = v1::JOB_STATE_FAILED;
  EXPECT_THAT(RunMuster(folder_, {"wait", "7"}), ExitsWith(1, "rank 3:\n  out of memory\\x1b[2J\n"));
}

TEST_F(OutageTest, WaitEndsAsTheFailedRankDid) {
  coordinator_.last_state = v1::JOB_STATE_FAILED;
  coordinator_.exit_status = 137;
  EXPECT_THAT(RunMuster(folder_, {"wait", "7"}), ExitsWith(137, "FAILED"));
}

TEST_F(OutageTest, ABrokenBackupLeavesTheOneBefore) {
  const auto file = folder_.Write("backup.db", "whole");
  EXPECT_EQ(RunMuster(folder_, {"backup", "--to", file}).status, 1);
  EXPECT_EQ(Must(ReadFile(file)), "whole");
}

}  // namespace
}  // namespace muster::client
