// Calls to the coordinator, each with a deadline, and with errors that say the fix.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/commands/command.h"
#include "common/base/status.h"
#include "common/rpc/channel.h"
#include "muster/v1/client.grpc.pb.h"

namespace muster::client {

using Stub = v1::ClientService::Stub;

// How often a command that waits asks again.
inline constexpr absl::Duration kPollPeriod = absl::Milliseconds(100);

// Whether the error means that the coordinator did not answer or cannot serve now, so that asking again may help.
bool IsOutage(const absl::Status& status);

class Connection {
 public:
  // Nothing is sent, and the token is not read, until the first call: a coordinator that is starting has yet to write
  // it.
  static absl::StatusOr<Connection> Open(const CommonArguments& arguments);

  void set_call_limit(absl::Duration limit) { call_limit_ = limit; }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                                const Request& request) {
    RETURN_IF_ERROR(Connect());
    grpc::ClientContext context;
    Limit(&context, call_limit_);
    Response response;
    const grpc::Status status = (stub_.get()->*method)(&context, request, &response);
    if (!status.ok()) return Explain(status);
    return response;
  }

  // For a call that is harmless to repeat. It waits a few seconds for a coordinator that does not answer.
  template <typename Request, typename Response>
  absl::StatusOr<Response> CallPatiently(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                                         const Request& request) {
    absl::StatusOr<Response> response;
    absl::Status status = PollUntil("an answer", std::nullopt, [&]() -> absl::StatusOr<bool> {
      response = Call(method, request);
      if (!response.ok()) return response.status();
      return true;
    });
    if (!status.ok()) return status;
    return response;
  }

  // Hands over each update of one WatchJob stream, which lasts until the job ends or `stop` is requested.
  absl::Status Watch(const v1::WatchJobRequest& request, const std::stop_token& stop,
                     const std::function<void(const v1::WatchJobResponse&)>& take);

  // Hands over the pieces of a database backup, in order.
  absl::Status FetchBackup(const std::function<absl::Status(std::string_view)>& take);

  // Repeats `attempt` until it gives true or an error. It rides out any outage, once the coordinator has answered or
  // if that starts within a few seconds. DEADLINE_EXCEEDED, which mentions `what`, after `timeout_seconds`.
  absl::Status PollUntil(std::string_view what, std::optional<double> timeout_seconds,
                         const std::function<absl::StatusOr<bool>()>& attempt);

 private:
  absl::Status Connect();
  void Limit(grpc::ClientContext* context, absl::Duration limit) const;
  absl::Status Explain(const grpc::Status& status) const;

  std::string address_;
  std::filesystem::path token_file_;
  Tls tls_;
  std::unique_ptr<Stub> stub_;
  absl::Duration call_limit_ = absl::Seconds(30);
  // The end of the PollUntil in progress, which no call outlasts by much.
  absl::Time poll_deadline_ = absl::InfiniteFuture();
};

v1::JobRequest JobNamed(const std::string& id_or_name);

// For an argument that is a path or a job. A word with no slash that names nothing here is taken for a job.
bool MayNameJob(const std::string& argument);
// `kind` is what else it could have been, such as "file".
absl::StatusOr<v1::JobSpec> FetchSpecInPlaceOf(std::string_view kind, const std::string& job,
                                               const CommonArguments& common);

// With fresh request ids, and a copy of the jobs' files. Sending it again makes no second job.
absl::StatusOr<v1::SubmitJobsRequest> NewSubmission(const std::vector<v1::JobSpec>& specs);

}  // namespace muster::client
