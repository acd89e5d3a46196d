#include "client/commands/connection.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/ui/terminal.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/job/job_files.h"
#include "common/rpc/channel.h"

namespace muster::client {
namespace {

constexpr absl::Duration kFirstAnswerLimit = absl::Seconds(10);
constexpr absl::Duration kShortestCallLimit = absl::Seconds(1);
constexpr absl::Duration kBackupLimit = absl::Minutes(30);

}  // namespace

bool IsOutage(const absl::Status& status) { return absl::IsUnavailable(status); }

absl::StatusOr<Connection> Connection::Open(const CommonArguments& arguments) {
  Connection connection;
  connection.address_ = CoordinatorAddress(arguments.coordinator);
  connection.token_file_ = TokenFile(arguments.token_file);
  ASSIGN_OR_RETURN(connection.tls_, LoadTls(arguments.tls_dir, /*serves=*/false));
  return connection;
}

absl::Status Connection::Connect() {
  if (stub_ != nullptr) return absl::OkStatus();
  const absl::StatusOr<std::string> token = ReadToken(token_file_);
  if (!token.ok()) {
    return {absl::IsNotFound(token.status()) ? absl::StatusCode::kUnavailable : absl::StatusCode::kUnauthenticated,
            absl::StrCat("cannot read the token: ", token.status().message(),
                         ". Start muster-coordinator, which writes admin.token in its state folder, or name that file "
                         "with --token-file or MUSTER_TOKEN_FILE")};
  }
  stub_ = v1::ClientService::NewStub(OpenChannel(address_, *token, tls_));
  return absl::OkStatus();
}

void Connection::Limit(grpc::ClientContext* context, absl::Duration limit) const {
  const absl::Time now = absl::Now();
  context->set_deadline(absl::ToChronoTime(now + std::min(limit, std::max(poll_deadline_ - now, kShortestCallLimit))));
}

absl::Status Connection::Explain(const grpc::Status& status) const {
  // The coordinator itself says that it cannot serve now, or that this token calls too often.
  if ((status.error_code() == grpc::StatusCode::UNAVAILABLE &&
       status.error_message().starts_with("the coordinator ")) ||
      (status.error_code() == grpc::StatusCode::RESOURCE_EXHAUSTED &&
       status.error_message().starts_with("the token "))) {
    return absl::UnavailableError(status.error_message());
  }
  switch (status.error_code()) {
    case grpc::StatusCode::UNAVAILABLE:
    case grpc::StatusCode::CANCELLED:
      return absl::UnavailableError(
          absl::StrCat("no coordinator answers at ", address_,
                       ". Start muster-coordinator, or give its address with --coordinator or MUSTER_ADDR. One that "
                       "uses TLS needs --tls-dir or MUSTER_TLS_DIR (",
                       status.error_message(), ")"));
    case grpc::StatusCode::DEADLINE_EXCEEDED:
      return absl::UnavailableError(
          absl::StrCat("the coordinator at ", address_, " did not answer in time; check its log and the network"));
    case grpc::StatusCode::UNAUTHENTICATED:
      return absl::UnauthenticatedError(
          absl::StrCat("the coordinator at ", address_, " refuses the token in ", token_file_.string(),
                       "; name a live one, such as its admin.token, with --token-file or MUSTER_TOKEN_FILE"));
    case grpc::StatusCode::UNIMPLEMENTED:
      return absl::UnimplementedError(absl::StrCat(address_, " is not a coordinator, or is one of an older release"));
    default:
      return FromGrpc(status);
  }
}

absl::Status Connection::Watch(const v1::WatchJobRequest& request, const std::stop_token& stop,
                               const std::function<void(const v1::WatchJobResponse&)>& take) {
  RETURN_IF_ERROR(Connect());
  grpc::ClientContext context;
  const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
  const auto reader = stub_->WatchJob(&context, request);
  for (v1::WatchJobResponse update; reader->Read(&update);) take(update);
  return Explain(reader->Finish());
}

absl::Status Connection::FetchBackup(const std::function<absl::Status(std::string_view)>& take) {
  RETURN_IF_ERROR(Connect());
  grpc::ClientContext context;
  Limit(&context, kBackupLimit);
  const auto reader = stub_->Backup(&context, {});
  absl::Status taken;
  for (v1::BackupChunk chunk; reader->Read(&chunk);) {
    if (taken.ok()) taken = take(chunk.data());
    if (!taken.ok()) context.TryCancel();
  }
  taken.Update(Explain(reader->Finish()));
  return taken;
}

absl::Status Connection::PollUntil(std::string_view what, std::optional<double> timeout_seconds,
                                   const std::function<absl::StatusOr<bool>()>& attempt) {
  const absl::Time start = absl::Now();
  if (timeout_seconds) poll_deadline_ = start + absl::Seconds(*timeout_seconds);
  const absl::Cleanup lift_deadline = [this] { poll_deadline_ = absl::InfiniteFuture(); };
  bool ever_answered = false;
  bool away = false;
  for (int attempts = 1;; ++attempts) {
    const absl::StatusOr<bool> done = attempt();
    if (done.ok() ? *done : !IsOutage(done.status())) return done.status();
    ever_answered = ever_answered || done.ok();
    if (!ever_answered && attempts > 1 && absl::Now() - start > kFirstAnswerLimit) return done.status();
    if (absl::Now() >= poll_deadline_) {
      return absl::DeadlineExceededError(absl::StrFormat("gave up after %g s of waiting for %s%s%s", *timeout_seconds,
                                                         what, done.ok() ? "" : ": ", done.status().message()));
    }
    if (away == done.ok()) {
      away = !away;
      const std::string_view why = done.status().message();
      away ? Note(absl::StrCat("Trying again: ", why.substr(0, why.find(". ")), "."), Colour::kYellow)
           : Note(absl::StrCat("The coordinator at ", address_, " answers now."));
    }
    std::fflush(stdout);
    absl::SleepFor(kPollPeriod);
  }
}

v1::JobRequest JobNamed(const std::string& id_or_name) {
  v1::JobRequest request;
  request.set_job(id_or_name);
  return request;
}

bool MayNameJob(const std::string& argument) {
  return argument.find('/') == std::string::npos && !PathExists(argument);
}

absl::StatusOr<v1::JobSpec> FetchSpecInPlaceOf(std::string_view kind, const std::string& job,
                                               const CommonArguments& common) {
  ASSIGN_OR_RETURN(Connection coordinator, Connection::Open(common));
  absl::StatusOr<v1::JobSpec> spec = coordinator.Call(&Stub::GetJobSpec, JobNamed(job));
  if (spec.ok()) return spec;
  return absl::InvalidArgumentError(absl::StrCat("there is no ", kind, " ", job,
                                                 " here, and asking for such a job failed: ", spec.status().message()));
}

absl::StatusOr<v1::SubmitJobsRequest> NewSubmission(const std::vector<v1::JobSpec>& specs) {
  absl::BitGen random;
  v1::SubmitJobsRequest request;
  const v1::JobSpec& first = specs.front();
  ASSIGN_OR_RETURN(*request.mutable_files(), CollectJobFiles(first));
  for (const v1::JobSpec& spec : specs) {
    v1::SubmitJobRequest& one = *request.add_jobs();
    *one.mutable_spec() = spec;
    one.set_request_id(absl::StrFormat("%016x%016x", random(), random()));
    if (spec.work_dir() == first.work_dir() && std::ranges::equal(spec.files(), first.files())) continue;
    ASSIGN_OR_RETURN(*one.mutable_files(), CollectJobFiles(spec));
  }
  return request;
}

}  // namespace muster::client
