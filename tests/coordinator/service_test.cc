// A whole coordinator over gRPC on loopback.
#include <sys/stat.h>

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "SQLiteCpp/Database.h"
#include "absl/strings/str_cat.h"
#include "coordinator/server.h"
#include "coordinator/store/row_feed.h"
#include "gmock/gmock.h"
#include "google/protobuf/empty.pb.h"
#include "grpcpp/grpcpp.h"
#include "muster/v1/client.grpc.pb.h"
#include "muster/v1/node.grpc.pb.h"
#include "tests/coordinator/model/world.h"
#include "tests/support/scratch.h"

namespace muster::coordinator {
namespace {

using absl::StatusCode;
using google::protobuf::Empty;
using testing::ElementsAre;
using testing::HasSubstr;
using Client = v1::ClientService::Stub;
using Nodes = v1::NodeService::Stub;

constexpr std::chrono::seconds kGenerous(120);

struct CallContext : grpc::ClientContext {
  CallContext() { set_deadline(std::chrono::system_clock::now() + kGenerous); }
};

template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> Call(Stub& stub, grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                              const Request& request) {
  CallContext context;
  Response response;
  RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response)));
  return response;
}

// Sends one message to any method, and returns the bytes of its replies.
absl::StatusOr<std::string> CallByName(const std::shared_ptr<grpc::Channel>& channel, const std::string& name,
                                       const std::string& request_bytes = "") {
  CallContext context;
  const grpc::internal::RpcMethod method(name.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING);
  const std::unique_ptr<grpc::ClientReaderWriter<Empty, Empty>> call(
      grpc::internal::ClientReaderWriterFactory<Empty, Empty>::Create(channel.get(), method, &context));
  // An empty message keeps the fields that it does not know.
  Empty request;
  Empty reply;
  if (!request.ParseFromString(request_bytes)) return absl::InvalidArgumentError("not a message");
  call->WriteLast(request, {});
  for (Empty next; call->Read(&next);) reply.MergeFrom(next);
  RETURN_IF_ERROR(FromGrpc(call->Finish()));
  return reply.SerializeAsString();
}

// A worker that says only what a test tells it to.
struct ScriptedNode {
  ScriptedNode(Nodes& nodes, int64_t incarnation) : stream(nodes.Connect(&context)) {
    report.mutable_info()->set_name("a");
    report.mutable_info()->set_incarnation(incarnation);
    report.mutable_info()->set_slots(1);
    Send();
  }
  ~ScriptedNode() { context.TryCancel(); }

  void Send() {
    report.set_sequence(report.sequence() + 1);
    stream->Write(report);
  }

  template <typename Condition>
  v1::NodeUpdate Await(const Condition& condition) {
    for (v1::NodeUpdate update; stream->Read(&update);) {
      if (condition(update)) return update;
    }
    throw std::runtime_error("the stream ended: " + stream->Finish().error_message());
  }

  // Answers the survey, and returns the generation that follows.
  v1::GenerationId TakeJob() {
    const v1::NodeUpdate survey = Await([](const auto& update) { return !update.directive().chores().empty(); });
    report.add_chores()->set_id(survey.directive().chores(0).id());
    report.mutable_chores(0)->set_done(true);
    Send();
    return Await([](const auto& update) { return !update.directive().jobs().empty(); })
        .directive()
        .jobs(0)
        .generation();
  }

  absl::Status AwaitEnd() {
    for (v1::NodeUpdate update; stream->Read(&update);) {
    }
    return FromGrpc(stream->Finish());
  }

  CallContext context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::NodeReport, v1::NodeUpdate>> stream;
  v1::NodeReport report;
};

struct Watcher {
  explicit Watcher(Client& client) {
    v1::WatchJobRequest request;
    request.set_job("tiny");
    stream = client.WatchJob(&context, request);
    stream->Read(&last);
  }
  ~Watcher() { context.TryCancel(); }

  absl::Status AwaitEnd() {
    for (v1::WatchJobResponse next; stream->Read(&next);) last = next;
    return FromGrpc(stream->Finish());
  }

  CallContext context;
  std::unique_ptr<grpc::ClientReader<v1::WatchJobResponse>> stream;
  v1::WatchJobResponse last;
};

class ServiceTest : public testing::Test {
 protected:
  ServiceTest() { Restart(); }

  void Restart() {
    server_.reset();
    server_ = Must(Server::Start({.state_dir = dir_.path(), .listen = "127.0.0.1:0"}));
    const auto channel = OpenChannel(server_->address(), Must(ReadToken(dir_ / "admin.token")));
    client_ = v1::ClientService::NewStub(channel);
    nodes_ = v1::NodeService::NewStub(channel);
  }

  absl::StatusOr<v1::Job> Submit(const std::string& request_id = "first") {
    v1::SubmitJobRequest request;
    *request.mutable_spec() = model::SpecWith("recovery { timeout_seconds: 600 }");
    request.set_request_id(request_id);
    return Call(*client_, &Client::SubmitJob, request);
  }

  static v1::JobRequest Tiny() {
    v1::JobRequest request;
    request.set_job("tiny");
    return request;
  }

  std::shared_ptr<grpc::Channel> ChannelAs(const std::string& name, v1::Role role) {
    v1::CreateTokenRequest request;
    request.set_name(name);
    request.set_role(role);
    return OpenChannel(server_->address(), Must(Call(*client_, &Client::CreateToken, request)).secret());
  }

  void Revoke(const std::string& name) {
    v1::RevokeTokenRequest request;
    request.set_name(name);
    Must(Call(*client_, &Client::RevokeToken, request));
  }

  ScratchDir dir_;
  std::unique_ptr<Server> server_;
  std::unique_ptr<Client> client_;
  std::unique_ptr<Nodes> nodes_;
};

TEST_F(ServiceTest, EveryCallOfBothServicesNeedsTheToken) {
  for (const char* token : {"", "not-the-token"}) {
    const auto channel = OpenChannel(server_->address(), token);
    for (const auto* file : {v1::Job::descriptor()->file(), v1::NodeReport::descriptor()->file()}) {
      const google::protobuf::ServiceDescriptor& service = *file->service(0);
      for (int i = 0; i < service.method_count(); ++i) {
        const std::string name = absl::StrCat("/", service.full_name(), "/", service.method(i)->name());
        EXPECT_THAT(CallByName(channel, name), FailsWith(StatusCode::kUnauthenticated, "")) << name;
      }
    }
  }
}

TEST_F(ServiceTest, ACallThatTheTableLacksIsRefusedEvenToAnAdmin) {
  EXPECT_THAT(RequireRole({"admin", v1::ROLE_ADMIN}, LeastRole("NewCall"), "NewCall"),
              FailsWith(StatusCode::kPermissionDenied, "no role"));
}

TEST_F(ServiceTest, RevokingEndsThatTokensOpenCallsAndNoOthers) {
  const auto nodes = v1::NodeService::NewStub(ChannelAs("rack", v1::ROLE_WORKER));
  const auto viewer = v1::ClientService::NewStub(ChannelAs("screen", v1::ROLE_VIEWER));
  ScriptedNode node(*nodes, 1);
  Must(Submit());
  v1::GetKeysRequest get;
  *get.mutable_generation() = node.TakeJob();
  get.add_keys("never");
  auto keys = std::async(std::launch::async, [&] { return Call(*nodes, &Nodes::GetKeys, get); });
  Watcher revoked(*viewer);
  Watcher other(*client_);

  Revoke("screen");
  EXPECT_THAT(revoked.AwaitEnd(), FailsWith(StatusCode::kUnauthenticated, "'screen' was revoked"));
  Revoke("rack");
  EXPECT_THAT(node.AwaitEnd(), FailsWith(StatusCode::kUnauthenticated, "'rack' was revoked"));
  EXPECT_THAT(keys.get(), FailsWith(StatusCode::kUnauthenticated, "'rack' was revoked"));
  server_.reset();
  EXPECT_FALSE(absl::IsUnauthenticated(other.AwaitEnd()));
}

TEST_F(ServiceTest, ThePeerTokenOutlastsARestart) {
  const auto peer_token = [&](int64_t incarnation) {
    ScriptedNode node(*nodes_, incarnation);
    return node.Await([](const v1::NodeUpdate& update) { return update.has_directive(); }).directive().peer_token();
  };
  const std::string first = peer_token(1);
  EXPECT_EQ(first, Must(ReadToken(dir_ / "peer.token")));
  Restart();
  EXPECT_EQ(peer_token(2), first);
}

TEST_F(ServiceTest, AWatchStartsAtOnceAndEndsWithTheJob) {
  EXPECT_THAT(Watcher(*client_).AwaitEnd(), FailsWith(StatusCode::kNotFound, "tiny"));
  Must(Submit());
  Watcher watcher(*client_);
  EXPECT_EQ(watcher.last.job().state(), v1::JOB_STATE_PENDING);
  EXPECT_FALSE(watcher.last.events().empty());
  Must(Call(*client_, &Client::CancelJob, Tiny()));
  EXPECT_TRUE(watcher.AwaitEnd().ok());
  EXPECT_EQ(watcher.last.job().state(), v1::JOB_STATE_CANCELLED);
}

TEST_F(ServiceTest, DeletingAJobDeletesItsLogs) {
  v1::AppendLogsRequest logs;
  logs.set_job_id(Must(Submit()).id());
  logs.add_lines()->set_text("a line");
  Must(Call(*nodes_, &Nodes::AppendLogs, logs));
  SQLite::Database database(dir_ / "logs.db", SQLite::OPEN_READONLY, 60'000);
  EXPECT_THAT(Call(*client_, &Client::DeleteJob, Tiny()), FailsWith(StatusCode::kFailedPrecondition, ""));
  EXPECT_EQ(database.execAndGet("SELECT count(*) FROM lines").getInt(), 1);
  Must(Call(*client_, &Client::CancelJob, Tiny()));
  EXPECT_EQ(Must(Call(*client_, &Client::DeleteJob, Tiny())).id(), logs.job_id());
  EXPECT_EQ(database.execAndGet("SELECT count(*) FROM lines").getInt(), 0);
  EXPECT_THAT(Call(*client_, &Client::GetJob, Tiny()), FailsWith(StatusCode::kNotFound, "tiny"));
}

TEST_F(ServiceTest, ServesHealthAndReflection) {
  const auto channel = OpenChannel(server_->address(), "");
  // Field 1 of the reply is SERVING; field 7 of the request is list_services.
  EXPECT_EQ(Must(CallByName(channel, "/grpc.health.v1.Health/Check")), "\x08\x01");
  EXPECT_THAT(Must(CallByName(channel, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", "\x3a\x01*")),
              testing::AllOf(HasSubstr("muster.v1.ClientService"), HasSubstr("muster.v1.NodeService")));
}

TEST_F(ServiceTest, ASecondCoordinatorIsRefusedAndLeavesTheFirstsFiles) {
  EXPECT_THAT(Server::Start({.state_dir = dir_.path(), .listen = "127.0.0.1:0"}),
              FailsWith(StatusCode::kFailedPrecondition, "another coordinator"));
  EXPECT_EQ(Must(ReadFile(dir_ / "address")), server_->address() + "\n");
  struct stat token{};
  ASSERT_EQ(stat((dir_ / "admin.token").c_str(), &token), 0);
  EXPECT_EQ(token.st_mode & 0777, 0600);
}

TEST_F(ServiceTest, ARetriedSubmitMakesOneJobEvenAcrossARestart) {
  const std::string id = Must(Submit()).id();
  Restart();
  EXPECT_EQ(Must(Submit()).id(), id);
  EXPECT_THAT(Submit("second"), FailsWith(StatusCode::kAlreadyExists, id));
  EXPECT_EQ(Must(Call(*client_, &Client::ListJobs, {})).jobs_size(), 1);
  EXPECT_EQ(Must(Call(*client_, &Client::GetJobSpec, Tiny())).train().steps(), 1000);
}

TEST_F(ServiceTest, CarriesRowsLogsAndIncidentsFromANodeToAClient) {
  ScriptedNode node(*nodes_, 1);
  const std::string id = Must(Submit()).id();
  const v1::GenerationId generation = node.TakeJob();
  EXPECT_TRUE(Must(Call(*nodes_, &Nodes::FindSources, generation)).may_start_fresh());

  v1::AppendLogsRequest logs;
  logs.set_job_id(id);
  logs.add_lines()->set_text("last words");
  Must(Call(*nodes_, &Nodes::AppendLogs, logs));
  v1::StepRow& row = *node.report.add_rows();
  row.set_sequence(7);
  *row.mutable_generation() = generation;
  row.mutable_metrics()->set_step(1);
  v1::RankReport& rank = *node.report.add_ranks();
  *rank.mutable_generation() = generation;
  rank.set_phase(v1::PHASE_FAILED);
  rank.mutable_failure()->set_kind(v1::FAILURE_KIND_KILLED);
  node.Send();
  node.Await([](const v1::NodeUpdate& update) { return update.acknowledged_row() == 7; });

  v1::ListMetricsRequest metrics;
  metrics.set_job("tiny");
  EXPECT_EQ(Must(Call(*client_, &Client::ListMetrics, metrics)).metrics_size(), 1);
  const v1::Job job = Must(Call(*client_, &Client::GetJob, Tiny()));
  EXPECT_EQ(job.generation(), 2);
  EXPECT_EQ(job.ranks().at(0).node(), "a");
  EXPECT_THAT(job.incidents().at(0).log_tail(), ElementsAre("last words"));
  EXPECT_THAT(Call(*nodes_, &Nodes::FindSources, generation), FailsWith(StatusCode::kAborted, "is over"));
}

TEST_F(ServiceTest, AWaitForKeysEndsWithTheKeysItsDeadlineOrTheGeneration) {
  ScriptedNode node(*nodes_, 1);
  Must(Submit());
  v1::GetKeysRequest get;
  *get.mutable_generation() = node.TakeJob();
  get.add_keys("x");
  get.add_keys("y");
  const auto wait = [&] {
    return std::async(std::launch::async, [this, get] { return Call(*nodes_, &Nodes::GetKeys, get); });
  };

  grpc::ClientContext impatient;
  impatient.set_deadline(std::chrono::system_clock::now() + std::chrono::milliseconds(20));
  v1::GetKeysResponse none;
  EXPECT_EQ(nodes_->GetKeys(&impatient, get, &none).error_code(), grpc::DEADLINE_EXCEEDED);

  auto served = wait();
  v1::SetKeyRequest set;
  *set.mutable_generation() = get.generation();
  for (const char* key : {"y", "x"}) {
    set.set_key(key);
    set.set_value(absl::StrCat(key, "!"));
    Must(Call(*nodes_, &Nodes::SetKey, set));
  }
  EXPECT_THAT(Must(served.get()).values(), ElementsAre("x!", "y!"));

  get.add_keys("never");
  auto aborted = wait();
  Must(Call(*client_, &Client::CancelJob, Tiny()));
  EXPECT_THAT(aborted.get(), FailsWith(StatusCode::kAborted, "is over"));
  EXPECT_THAT(Call(*nodes_, &Nodes::SetKey, set), FailsWith(StatusCode::kAborted, "is over"));
}

TEST_F(ServiceTest, ANewerIncarnationEndsTheOldStreamAndAShutdownEndsItsOwn) {
  const auto first_update = [](const v1::NodeUpdate& update) { return update.has_directive(); };
  ScriptedNode older(*nodes_, 1);
  older.Await(first_update);
  ScriptedNode newer(*nodes_, 2);
  EXPECT_THAT(older.AwaitEnd(), FailsWith(StatusCode::kAlreadyExists, "newer worker"));
  newer.Await(first_update);
  server_.reset();
  EXPECT_FALSE(newer.AwaitEnd().ok());
}

TEST_F(ServiceTest, ANodeThatHasSaidItsLastLearnsWhatBecameOfIt) {
  const auto say_last = [&](const std::string& name) {
    v1::NodeReport report;
    report.mutable_info()->set_name(name);
    CallContext context;
    const auto stream = nodes_->Connect(&context);
    stream->WriteLast(report, {});
    for (v1::NodeUpdate update; stream->Read(&update);) {
    }
    return FromGrpc(stream->Finish());
  };
  for (int i = 0; i < 50; ++i) ASSERT_THAT(say_last(""), FailsWith(StatusCode::kInvalidArgument, "--name"));
  EXPECT_EQ(say_last("a"), absl::OkStatus());

  SQLite::Database database(dir_ / "coordinator.db", SQLite::OPEN_READWRITE, 60'000);
  EXPECT_EQ(database.execAndGet("SELECT count(*) FROM nodes").getInt(), 1);
  database.exec("CREATE TRIGGER full BEFORE INSERT ON nodes BEGIN SELECT RAISE(FAIL, 'the disk is full'); END");
  EXPECT_THAT(say_last("b"), FailsWith(StatusCode::kUnavailable, "the disk is full"));
}

TEST_F(ServiceTest, AFailedCommitLeavesNothingInMemoryAndTellsNoNode) {
  ScriptedNode node(*nodes_, 1);
  node.Await([](const v1::NodeUpdate& update) { return update.has_directive(); });
  SQLite::Database database(dir_ / "coordinator.db", SQLite::OPEN_READWRITE, 60'000);
  database.exec("CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT RAISE(FAIL, 'the disk is full'); END");
  EXPECT_THAT(Submit(), FailsWith(StatusCode::kUnavailable, "the disk is full"));
  v1::NodeUpdate update;
  EXPECT_FALSE(node.stream->Read(&update));

  database.exec("DROP TRIGGER full");
  const auto deadline = std::chrono::steady_clock::now() + kGenerous;
  while (!Call(*client_, &Client::ListJobs, {}).ok() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  EXPECT_THAT(Call(*client_, &Client::GetJob, Tiny()), FailsWith(StatusCode::kNotFound, "tiny"));
  EXPECT_TRUE(Submit().ok());
}

TEST_F(ServiceTest, ABackupRestoresTheJobs) {
  const std::string id = Must(Submit()).id();
  CallContext context;
  const auto reader = client_->Backup(&context, {});
  std::string bytes;
  for (v1::BackupChunk chunk; reader->Read(&chunk);) bytes += chunk.data();
  Must(FromGrpc(reader->Finish()));

  const ScratchDir restored;
  restored.Write("coordinator.db", bytes);
  EXPECT_EQ(Must(Must(Store::Open(restored.path()))->Load()).jobs.at(0).record.status().id(), id);
}

TEST(RowFeedTest, StartsAgainAtTheFirstRowThatARollbackReplaced) {
  const ScratchDir dir;
  const auto store = Must(Store::Open(dir.path()));
  const auto train = [&](int64_t generation, int64_t restored, int64_t last) {
    Decision decision;
    decision.changes.push_back({"j", RollBackRows{v1::MakeSavePoint(generation, restored)}});
    for (PutRow row{.generation = generation}; restored < last;) {
      row.metrics.set_step(++restored);
      decision.changes.push_back({"j", row});
    }
    Must(store->Commit(decision));
  };
  const auto steps = [&](RowFeed& feed) {
    v1::WatchJobResponse news;
    Must(feed.Read(store->database(), "j", *news.mutable_metrics()));
    std::vector<int64_t> numbers;
    for (const v1::StepMetrics& row : news.metrics()) numbers.push_back(row.step());
    return numbers;
  };
  RowFeed feed(2);
  RowFeed ahead(5);
  train(1, 0, 4);
  EXPECT_THAT(steps(feed), ElementsAre(3, 4));
  EXPECT_THAT(steps(feed), ElementsAre());
  EXPECT_THAT(steps(ahead), ElementsAre());
  train(2, 1, 6);
  EXPECT_THAT(steps(feed), ElementsAre(2, 3, 4, 5, 6));
  EXPECT_THAT(steps(ahead), ElementsAre(6));
  train(3, 6, 7);
  EXPECT_THAT(steps(feed), ElementsAre(7));
  train(4, 0, 1);
  EXPECT_THAT(steps(feed), ElementsAre(1));
}

TEST(StatusCacheTest, ReadsArchivedJobsFromTheDatabase) {
  const ScratchDir dir;
  const auto store = Must(Store::Open(dir.path()));
  Decision ended;
  for (int order = 1; order <= Retention().ended_jobs + 1; ++order) {
    JobRecord& record = ended.jobs.emplace_back();
    record.set_order(order);
    record.mutable_status()->set_id(absl::StrCat("j", order));
    record.mutable_status()->set_name(absl::StrCat("name", order));
    record.mutable_status()->set_state(v1::JOB_STATE_CANCELLED);
    record.mutable_status()->set_end_time(order);
  }
  Must(store->Commit(ended));
  const auto logs = Must(LogStore::Open(dir.path()));
  Rendezvous rendezvous;
  const auto loop = Must(Loop::Start(*store, *logs, rendezvous, "peer", [](const Notice&) {}));
  const v1::ListJobsResponse in_memory = Must(loop->Ask(&Cluster::ListJobs, v1::ListJobsRequest()));
  EXPECT_EQ(in_memory.jobs(0).name(), "");
  EXPECT_EQ(in_memory.jobs(1).name(), "name2");

  StatusCache cache(*loop, *store);
  EXPECT_EQ(Must(cache.Jobs({}))->message().jobs(0).name(), "name1");
  EXPECT_EQ(Must(cache.Job("name1"))->message().state(), v1::JOB_STATE_CANCELLED);
}

TEST(StatusCacheTest, SharesALargeViewUntilACommandAndNeverASmallOne) {
  const ScratchDir dir;
  const auto store = Must(Store::Open(dir.path()));
  const auto logs = Must(LogStore::Open(dir.path()));
  Rendezvous rendezvous;
  const auto loop = Must(Loop::Start(*store, *logs, rendezvous, "peer", [](const Notice&) {}));
  StatusCache cache(*loop, *store);
  const auto small = Must(cache.Nodes());
  EXPECT_NE(Must(cache.Nodes()), small);

  Must(loop->Call(
      [](Cluster& cluster) {
        v1::NodeReport report;
        report.mutable_info()->set_name("a");
        report.mutable_info()->set_slots(1);
        report.mutable_info()->set_address(std::string(60 << 10, 'x'));
        cluster.Report(1, report);
        return absl::OkStatus();
      },
      {}));
  // A stalled machine can outlast a view's life between two calls.
  const auto deadline = std::chrono::steady_clock::now() + kGenerous;
  auto large = Must(cache.Nodes());
  for (auto next = Must(cache.Nodes()); next != large; next = Must(cache.Nodes())) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline);
    large = next;
  }
  cache.Invalidate();
  EXPECT_NE(Must(cache.Nodes()), large);
}

}  // namespace
}  // namespace muster::coordinator
