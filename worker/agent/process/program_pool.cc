#include "worker/agent/process/program_pool.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/host/descriptor_passing.h"
#include "worker/agent/process/process_tree.h"

namespace muster::agent {

namespace {

// Freeing much memory takes a while, but a process that is stuck in a driver or in storage may never end.
constexpr Seconds kLongestProgramDeath{120};

absl::StatusOr<Fd> MessageFile(const google::protobuf::Message& message) {
  Fd file(memfd_create("muster-launch", MFD_CLOEXEC));
  if (!file.valid()) return absl::ErrnoToStatus(errno, "cannot make a file for the command");
  RETURN_IF_ERROR(WriteAll(file, message.SerializeAsString(), "the command"));
  lseek(file.get(), 0, SEEK_SET);
  return file;
}

// The first end is this process's, and never blocks.
absl::StatusOr<std::pair<Fd, Fd>> PacketSockets() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a socket for the supervisor");
  }
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return std::pair(Fd(ends[0]), Fd(ends[1]));
}

}  // namespace

Program::Program(EventLoop& loop, LogBook& logs, std::unique_ptr<ChildProcess> supervisor, Sockets sockets)
    : RankProcess(loop, logs, std::move(supervisor)),
      sockets_(std::move(sockets)),
      reader_(std::make_unique<ReportReader>(ReportReader::Handlers())) {
  Listen(sockets_.control, [this](std::string_view packet) { HearSupervisor(packet); });
  Listen(sockets_.reports, [this](std::string_view bytes) { reader_->Add(bytes, age()); });
  Listen(sockets_.state, [this](std::string_view packet) {
    if (on_request_) on_request_(packet);
  });
}

absl::Status Program::Order(supervisor::Packet order, const v1::JobSpec& launch) const {
  // Not in its arguments, which every account can read.
  ASSIGN_OR_RETURN(const Fd file, MessageFile(launch));
  supervisor::Send(sockets_.control.get(), order);
  SendDescriptor(sockets_.control.get(), file);
  return absl::OkStatus();
}

absl::Status Program::Run(v1::JobSpec launch, Place place, RowHandler on_row) {
  BeginRun();
  launch_ = std::move(launch);
  place_ = std::move(place);
  started_ = Clock::now();
  reader_ = std::make_unique<ReportReader>(ReportReader::Handlers{
      .on_row = std::move(on_row), .on_warning = [this](std::string_view text) { output().Say(text); }});
  pid_ = 0;
  outcome_.reset();
  lingering_since_.reset();
  stop_expected_ = false;
  return Order(supervisor::kStart, launch_);
}

absl::Status Program::StartStandby(const google::protobuf::RepeatedPtrField<std::string>& command) {
  if (standby_ != 0 || retired_) return absl::OkStatus();
  v1::JobSpec launch = launch_;
  *launch.mutable_command() = command;
  return Order(supervisor::kStartStandby, launch);
}

bool Program::SendToScript(std::string packet, const Fd& file) const {
  return SendDescriptor(sockets_.state.get(), file, std::move(packet));
}

void Program::Retire() {
  retired_ = true;
  if (wait_status() && !reaped()) Kill();
}

void Program::Tick() {
  if (std::exchange(rests_, false) && !wait_status()) {
    FinishReading();
    EndRun(outcome_.value_or(0));
    if (retired_) Kill();
  }
  reader_->Tick(age());
  RankProcess::Tick();
}

void Program::LimitLingering(Seconds grace) {
  if (lingering_since_ && loop_.now() > *lingering_since_ + grace) Kill();
}

void Program::HearSupervisor(std::string_view packet) {
  const std::string_view text = packet.substr(1);
  if (packet.front() == supervisor::kCannotStart) start_error_ = RepairUtf8(text);
  if (packet.front() == supervisor::kLingering) lingering_since_ = loop_.now();
  if (int number = 0; absl::SimpleAtoi(text, &number)) {
    if (packet.front() == supervisor::kStarted) pid_ = number;
    if (packet.front() == supervisor::kStandby) standby_ = number;
    if (packet.front() == supervisor::kEnded || packet.front() == supervisor::kResting) outcome_ = number;
    rests_ |= packet.front() == supervisor::kResting;
  }
}

void Program::AskToEnd() { supervisor::Send(sockets_.control.get(), supervisor::kTerminate); }

void Program::Kill() {
  if (standby_ != 0 && !retired_) {
    supervisor::Send(sockets_.control.get(), supervisor::kKill);
  } else {
    retired_ = true;
    shutdown(sockets_.control.get(), SHUT_WR);
  }
  kill(child().pid(), SIGCONT);
}

void Program::FinishReading() {
  // A read gives one packet, and an error comes first if the other end left one of ours unread.
  constexpr int kMostPacketsLeft = 16;
  for (int read = 0; read < kMostPacketsLeft; ++read) CatchUp();
  reader_->Finish(age());
}

int Program::Conclude(int child_status) {
  FinishReading();
  // The supervisor was killed, and the program with it. Its group is all that can still be found.
  if (!outcome_ && pid_ > 0) kill(-pid_, SIGKILL);
  return outcome_.value_or(child_status);
}

std::vector<pid_t> Program::Members() const { return DescendantsOf(child().pid(), standby_); }

ProgramPool::ProgramPool(EventLoop& loop, LogBook& logs, std::filesystem::path worker_program,
                         std::vector<std::string> environment)
    : loop_(loop), logs_(logs), worker_program_(std::move(worker_program)), environment_(std::move(environment)) {}

absl::StatusOr<std::shared_ptr<Program>> ProgramPool::Start(const v1::Confinement& confinement,
                                                            const v1::JobFiles& files) {
  ASSIGN_OR_RETURN(const Fd confinement_file, MessageFile(confinement));
  ASSIGN_OR_RETURN(const Fd files_file, MessageFile(files));
  ASSIGN_OR_RETURN(auto control, PacketSockets());
  ASSIGN_OR_RETURN(auto state, PacketSockets());
  ASSIGN_OR_RETURN(Pipe reports, MakePipe());
  const ChildSetup setup{.descriptors = {reports.writer.get(), control.second.get(), state.second.get(),
                                         confinement_file.get(), files_file.get()},
                         .outlives_parent = true};
  ASSIGN_OR_RETURN(
      std::unique_ptr<ChildProcess> child,
      ChildProcess::Start({worker_program_.string(), std::string(supervisor::kMode)}, environment_, setup));
  Program::Sockets sockets{std::move(control.first), std::move(reports.reader), std::move(state.first)};
  return programs_.emplace_back(std::make_shared<Program>(loop_, logs_, std::move(child), std::move(sockets)));
}

absl::StatusOr<bool> ProgramPool::IsClear(const Program::Place& place) const {
  bool clear = true;
  for (const auto& program : programs_) {
    const v1::GenerationId& other = program->place().generation;
    const bool earlier =
        other.job_id() == place.generation.job_id() && other.generation() < place.generation.generation();
    if (!program->dismissed() || program->wait_status() || !(earlier || program->place().slot == place.slot)) continue;
    if (program->overdue() > kLongestProgramDeath) {
      return absl::DeadlineExceededError(absl::StrCat("processes of job ", other.job_id(), " below process ",
                                                      program->child().pid(), " outlast SIGKILL; check this node"));
    }
    clear = false;
  }
  return clear;
}

void ProgramPool::KillAll() {
  for (const auto& program : programs_) {
    program->Retire();
    program->Dismiss(Seconds::zero());
  }
}

void ProgramPool::ExpectStops() {
  for (const auto& program : programs_) program->ExpectStop();
}

bool ProgramPool::AnyStopping() const {
  return std::ranges::any_of(programs_, [](const auto& program) {
    return program->dismissed() && !program->wait_status() && program->overdue() < kLongestProgramDeath;
  });
}

void ProgramPool::Tick() {
  for (const auto& program : programs_) program->Tick();
  std::erase_if(programs_, [](const auto& program) { return program->reaped(); });
}

}  // namespace muster::agent
