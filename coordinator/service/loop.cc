#include "coordinator/service/loop.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <utility>
#include <variant>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "spdlog/spdlog.h"

namespace muster::coordinator {
namespace {

constexpr std::chrono::milliseconds kIdleRound(50);
constexpr absl::Duration kOutagePause = absl::Milliseconds(500);

absl::Status ShuttingDown() { return absl::UnavailableError("the coordinator is shutting down"); }

void LogDecision(const Decision& decision) {
  for (const std::string& note : decision.notes) spdlog::info("{}", note);
  for (const std::string& bug : decision.bugs) spdlog::error("internal error: {}", bug);
  for (const Change& change : decision.changes) {
    const auto* event = std::get_if<v1::Event>(&change.what);
    if (event == nullptr) continue;
    spdlog::log(event->severity() == v1::SEVERITY_INFO ? spdlog::level::info : spdlog::level::warn, "{}: {}",
                change.job_id, event->message());
  }
}

}  // namespace

std::string RandomName(int digits) {
  absl::BitGen random;
  std::string name;
  while (name.size() < digits) name += "0123456789abcdef"[absl::Uniform(random, 0, 16)];
  return name;
}

absl::StatusOr<std::unique_ptr<Loop>> Loop::Start(Store& store, LogStore& logs, Rendezvous& rendezvous,
                                                  std::string peer_token, std::function<void(const Notice&)> announce) {
  std::unique_ptr<Loop> loop(new Loop(store, logs, rendezvous, std::move(peer_token)));
  loop->announce_ = std::move(announce);
  RETURN_IF_ERROR(loop->Reload());
  // The rendezvous must know the open generations before the first call comes.
  RETURN_IF_ERROR(loop->Settle());
  loop->thread_ = std::thread(&Loop::Run, loop.get());
  return loop;
}

Loop::~Loop() { Stop(); }

void Loop::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Loop::Post(Task task) {
  UniqueLock lock(mutex_);
  const bool refused = stopping_;
  if (!refused) tasks_.push_back(std::move(task));
  lock.unlock();
  wake_.notify_one();
  if (refused && task.finish) task.finish(ShuttingDown());  // NOLINT(bugprone-use-after-move)
}

StreamId Loop::OpenStream(std::shared_ptr<NodeLink> link) {
  UniqueLock lock(mutex_);
  const StreamId stream = ++last_stream_;
  lock.unlock();
  const auto refuse = [link](const absl::Status& round) {
    if (!round.ok()) link->End(round);
  };
  Post({.apply = [this, stream, link = std::move(link)] { links_[stream] = link; }, .finish = refuse});
  return stream;
}

void Loop::Report(StreamId stream, v1::NodeReport report) {
  Post({.apply = [this, stream, report = std::move(report)] {
    const auto link = links_.find(stream);
    if (link == links_.end()) return;
    cluster_->Report(stream, report);
    link->second->ReportTaken();
  }});
}

void Loop::CloseStream(StreamId stream) {
  Post({.apply = [this, stream] {
    if (closed_links_.insert(links_.extract(stream)).inserted) cluster_->StreamClosed(stream);
  }});
}

absl::Status Loop::Call(const std::function<absl::Status(Cluster&)>& change,
                        const std::function<absl::Status(const Cluster&)>& read) {
  absl::Status status;
  const auto done = std::make_shared<std::promise<void>>();
  const auto apply = [&] {
    if (change) status = change(*cluster_);
  };
  const auto finish = [&, done](const absl::Status& round) {
    status.Update(round);
    if (status.ok() && read) status = read(*cluster_);
    done->set_value();
  };
  Post({.apply = apply, .finish = finish});
  done->get_future().wait();
  return status;
}

void Loop::Run() {
  for (bool last = false; !last;) {
    std::vector<Task> tasks;
    {
      UniqueLock lock(mutex_);
      wake_.wait_for(lock, kIdleRound,
                     [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_ || !tasks_.empty(); });
      tasks.swap(tasks_);
      last = stopping_;
    }
    RunRound(tasks);
  }
  EndStreams(ShuttingDown());
}

void Loop::RunRound(const std::vector<Task>& tasks) {
  if (!cluster_ && absl::AbsDuration(absl::Now() - outage_start_) > kOutagePause) {
    absl::Status fixed = store_.CheckRoom();
    if (fixed.ok()) fixed = Reload();
    if (fixed.ok()) {
      outage_ = absl::OkStatus();
      spdlog::info("serving again, from the stored state");
    } else {
      BeginOutage(fixed);
    }
  }
  if (cluster_) {
    cluster_->SetTime(absl::Now());
    for (const Task& task : tasks) task.apply();
    if (const absl::Status committed = Settle(); !committed.ok()) BeginOutage(committed);
  }
  for (const Task& task : tasks) {
    if (task.finish) task.finish(outage_);
  }
}

void Loop::BeginOutage(const absl::Status& cause) {
  outage_ = absl::UnavailableError(absl::StrCat("the coordinator cannot store its state: ", cause.message(),
                                                ". Jobs go on training, and it serves again once that is fixed"));
  outage_start_ = absl::Now();
  if (cluster_) spdlog::error("{}", std::string(outage_.message()));
  cluster_.reset();
  EndStreams(outage_);
}

absl::Status Loop::Reload() {
  ASSIGN_OR_RETURN(StoredState stored, store_.Load());
  cluster_ = std::make_unique<Cluster>(std::move(stored), std::bind_front(&Store::LoadJob, &store_), absl::Now(),
                                       RandomName(12), peer_token_);
  return absl::OkStatus();
}

absl::Status Loop::Settle() {
  Decision decision = cluster_->Decide();
  for (Change& change : decision.changes) {
    // An incident is worth storing even if its lines cannot be read.
    if (auto* record = std::get_if<IncidentRecord>(&change.what)) {
      logs_.FillTail(change.job_id, *record->mutable_incident()).IgnoreError();
    }
  }
  RETURN_IF_ERROR(store_.Commit(decision));
  for (const auto& [job, generation] : decision.open_generations) rendezvous_.Open(job, generation);
  for (const auto& [stream, why] : decision.ended_streams) {
    if (const auto link = links_.extract(stream)) link.mapped()->End(why);
    if (const auto link = closed_links_.extract(stream)) link.mapped()->End(why);
  }
  for (const auto& [stream, link] : std::exchange(closed_links_, {})) link->End(absl::OkStatus());
  for (auto& [stream, update] : decision.updates) {
    if (const auto link = links_.find(stream); link != links_.end()) link->second->Send(std::move(update));
  }
  std::ranges::for_each(decision.notices, announce_);
  LogDecision(decision);
  return absl::OkStatus();
}

void Loop::EndStreams(const absl::Status& why) {
  links_.merge(closed_links_);
  for (const auto& [stream, link] : std::exchange(links_, {})) link->End(why);
}

}  // namespace muster::coordinator
