#include "worker/agent/jobs/script_session.h"

#include <fcntl.h>

#include <algorithm>
#include <chrono>
#include <ranges>
#include <utility>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/save_point.h"
#include "worker/agent/jobs/script_sources.h"

namespace muster::agent {
namespace {

constexpr size_t kLongestScriptMessage = 4000;
constexpr int kMaxDamagedOfScript = 100;

std::string ScriptMessage(std::string_view text) { return RepairUtf8(text.substr(0, kLongestScriptMessage)); }

bool IsLost(const absl::Status& status) { return absl::IsNotFound(status) || absl::IsDataLoss(status); }

}  // namespace

ScriptSession::ScriptSession(const HostedJob& job, JobSnapshots& snapshots, Program& program, int rank)
    : job_(job), snapshots_(snapshots), program_(program), rank_(rank) {}

void ScriptSession::Hear(std::string_view packet) {
  v1::ScriptRequest request;
  absl::Status status = FromJson(packet, &request);
  if (status.ok()) status = Serve(request);
  account_.set_progress(account_.progress() + 1);
  if (status.ok()) return;
  if (request.has_borrow()) return SendAnswer(status);
  // The program would take its state for kept.
  fatal_ = ScriptMessage(WithContext(status, "muster.State made a request that this worker refuses").message());
}

absl::Status ScriptSession::Serve(const v1::ScriptRequest& request) {
  const NodeFacilities& node = job_.node();
  switch (request.kind_case()) {
    case v1::ScriptRequest::kOpen:
      account_.set_keeps_state(true);
      node.link.ReportWithin(Seconds(0));
      return AnswerLater([&node, job = job_.directive()](const std::stop_token& stop) -> absl::StatusOr<Answer> {
        Answer answer;
        ASSIGN_OR_RETURN(*answer.reply.mutable_sources(), ListScriptSources(node, job, stop));
        return answer;
      });
    case v1::ScriptRequest::kFetch:
      fetching_ = request.fetch().source();
      return AnswerLater(
          [&node, job = job_.directive(), request](const std::stop_token& stop) -> absl::StatusOr<Answer> {
            Answer answer;
            ASSIGN_OR_RETURN(answer.snapshot, FetchForScript(node, job, request.fetch(), stop));
            *answer.reply.mutable_files() = ScriptFilesOf(answer.snapshot->description);
            return answer;
          });
    case v1::ScriptRequest::kRestored:
      if (request.restored().point().step() < 0) return absl::InvalidArgumentError("the step is negative");
      fetched_.clear();
      account_.set_restored_from(request.restored().from());
      account_.set_restored_step(request.restored().point().step());
      node.link.ReportWithin(Seconds(0));
      return absl::OkStatus();
    case v1::ScriptRequest::kBorrow:
      return Lend(request.borrow());
    case v1::ScriptRequest::kFilled:
      return Keep(request.filled());
    case v1::ScriptRequest::kSecured:
      *account_.mutable_secured() = v1::MakeSavePoint(job_.generation(), request.secured());
      snapshots_.NoteSecured(account_.secured());
      node.link.ReportWithin(Seconds(0));
      return absl::OkStatus();
    case v1::ScriptRequest::kStopped:
      stopped_ = true;
      program_.ExpectStop();
      return absl::OkStatus();
    case v1::ScriptRequest::kFatal:
      fatal_ = ScriptMessage(request.fatal());
      return absl::OkStatus();
    case v1::ScriptRequest::kStandby: {
      // Otherwise a wrapper runs it, and that may do anything before. A script's "#!" adds its interpreter in front.
      const auto& words = request.standby().arguments();
      const auto& command = job_.directive().spec().command();
      const bool is_the_command =
          std::ranges::equal(words, command) || std::ranges::equal(words | std::views::drop(1), command);
      const bool wanted = is_the_command && !request.standby().command().empty();
      return wanted ? program_.StartStandby(request.standby().command()) : absl::OkStatus();
    }
    case v1::ScriptRequest::KIND_NOT_SET:
      break;
  }
  return absl::InvalidArgumentError("it is empty");
}

absl::Status ScriptSession::AnswerLater(std::function<absl::StatusOr<Answer>(const std::stop_token&)> work) {
  if (answering_) return absl::FailedPreconditionError("the one before has no reply yet");
  const auto promise = std::make_shared<std::promise<absl::StatusOr<Answer>>>();
  answer_ = promise->get_future();
  answering_.emplace(
      job_.node().tasks.Start([promise, work = std::move(work), &loop = job_.node().loop](const std::stop_token& stop) {
        promise->set_value(work(stop));
        loop.Post([] {});
      }));
  return absl::OkStatus();
}

void ScriptSession::SendAnswer(const absl::StatusOr<Answer>& answer) {
  const v1::ScriptRequest::Source source = std::exchange(fetching_, {});
  if (answer.ok()) {
    // A program needs each rank's files of a source once at most.
    if (answer->snapshot != nullptr) {
      std::erase_if(fetched_,
                    [&](const auto& one) { return one->description.rank() == answer->snapshot->description.rank(); });
      fetched_.push_back(answer->snapshot);
    }
    Send(answer->reply, answer->snapshot != nullptr ? answer->snapshot->buffer.get() : nullptr);
    return;
  }
  // The generation is over, and the directive that says so is on its way.
  if (absl::IsAborted(answer.status())) return;
  v1::ScriptReply reply;
  reply.mutable_error()->set_message(ScriptMessage(answer.status().message()));
  reply.mutable_error()->set_lost(IsLost(answer.status()));
  if (reply.error().lost() && source.from() == v1::RESTORED_FROM_CHECKPOINT &&
      account_.damaged_size() < kMaxDamagedOfScript) {
    v1::DamagedCheckpoint& damaged = *account_.add_damaged();
    *damaged.mutable_point() = source.point();
    damaged.set_message(reply.error().message());
    damaged.set_incomplete(absl::IsNotFound(answer.status()));
  }
  Send(reply);
}

absl::Status ScriptSession::Lend(int64_t bytes) {
  loan_.reset();
  ASSIGN_OR_RETURN(loan_, job_.node().buffers.Take(bytes, job_.id()));
  v1::ScriptReply reply;
  reply.set_buffer_id(loan_->id());
  Send(reply, loan_.get());
  return absl::OkStatus();
}

absl::Status ScriptSession::Keep(const v1::ScriptRequest::Filled& files) {
  if (loan_ == nullptr || !restored()) return absl::FailedPreconditionError("it has borrowed no buffer");
  const auto fits = [&](int64_t bytes) { return bytes >= 0 && bytes <= loan_->bytes(); };
  if (files.step() < 1 || !fits(files.data_bytes()) || !fits(files.metadata_bytes())) {
    return absl::InvalidArgumentError("a snapshot's step or size is out of range");
  }
  const v1::JobDirective& job = job_.directive();
  return snapshots_.Keep(DescribeScriptFiles(job.generation(), rank_, job.spec().ranks(), files),
                         std::exchange(loan_, nullptr), files.checkpoint());
}

bool ScriptSession::Send(const v1::ScriptReply& reply, const SharedBuffer* memory) {
  return program_.SendToScript(ToJson(reply),
                               memory != nullptr ? OpenFile(memory->Describe().path(), O_RDWR).value_or(Fd()) : Fd());
}

void ScriptSession::Reconcile() {
  if (answering_ && answer_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    answering_.reset();
    SendAnswer(answer_.get());
  }
  if (!opened()) return;
  v1::ScriptReply reply;
  v1::ScriptReply::Status& status = *reply.mutable_status();
  status.set_stop(job_.directive().command() == v1::COMMAND_STOP_TO_CHECKPOINT);
  if (const auto held = snapshots_.HeldOf(rank_); held && held->point.generation() == job_.generation()) {
    status.set_held_step(held->point.step());
    status.set_held_cost_seconds(held->cost_seconds);
  }
  if (const ShardQueue* shards = snapshots_.ShardsOf(rank_)) status.set_written_step(shards->finished_step());
  if (std::string told = status.SerializeAsString(); told != told_ && Send(reply)) told_ = std::move(told);
}

}  // namespace muster::agent
