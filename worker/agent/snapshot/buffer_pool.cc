#include "worker/agent/snapshot/buffer_pool.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "worker/agent/host/memory.h"

namespace muster::agent {

namespace {

// How long a spare is kept beyond one for each lent buffer of its size. A checkpoint being written needs such a one.
constexpr Seconds kSurplusLifetime{10};

absl::Status NoRoomFor(int64_t bytes, std::string_view why) {
  return absl::ResourceExhaustedError(absl::StrFormat("no memory for a snapshot of %.1f MiB: %s", bytes / 0x1p20, why));
}

}  // namespace

absl::StatusOr<std::unique_ptr<SharedBuffer>> SharedBuffer::Create(int64_t id, int64_t bytes, std::string job_id) {
  auto buffer = std::make_unique<SharedBuffer>();
  buffer->id_ = id;
  buffer->job_id_ = std::move(job_id);
  buffer->fd_ = Fd(memfd_create("muster-snapshot", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!buffer->fd_.valid() || ftruncate(buffer->fd_.get(), bytes) != 0) return NoRoomFor(bytes, std::strerror(errno));
  // Whoever shrank it would end this process.
  if (fcntl(buffer->fd_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
    return NoRoomFor(bytes, std::strerror(errno));
  ASSIGN_OR_RETURN(buffer->mapping_, Mapping::Open(buffer->Describe().path(), Mapping::Access::kWrite));
  return buffer;
}

int64_t SharedBuffer::missing_bytes() const {
  struct stat facts{};
  fstat(fd_.get(), &facts);
  return std::max<int64_t>(0, bytes() - facts.st_blocks * S_BLKSIZE);
}

absl::Status SharedBuffer::MakeReadyUpTo(int64_t end) {
  constexpr int64_t kStep = 2 << 20;
  if (end <= ready_bytes_) return absl::OkStatus();
  end = std::min(bytes(), (end + kStep - 1) / kStep * kStep);
  if (end > ready_bytes_) RETURN_IF_ERROR(MakePagesReady(fd_, mapping_, ready_bytes_, end - ready_bytes_));
  ready_bytes_ = end;
  return absl::OkStatus();
}

SharedBuffer::~SharedBuffer() {
  // An engine may keep its mapping, which would keep the pages.
  if (bytes() > 0) fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, bytes());
}

v1::Buffer SharedBuffer::Describe() const {
  v1::Buffer buffer;
  buffer.set_id(id_);
  buffer.set_path(absl::StrCat("/proc/", getpid(), "/fd/", fd_.get()));
  buffer.set_bytes(bytes());
  return buffer;
}

BufferPool::BufferPool() : trimmer_([this](const std::stop_token& stop) { Trim(stop); }) {}

absl::StatusOr<std::shared_ptr<SharedBuffer>> BufferPool::Take(int64_t bytes, const std::string& job_id) {
  if (bytes < 0) return absl::InvalidArgumentError(absl::StrCat("a buffer cannot have ", bytes, " bytes"));
  UniqueLock lock(mutex_);
  for (auto spare = spares_.rbegin(); spare != spares_.rend(); ++spare) {
    if (spare->buffer->bytes() != bytes || spare->buffer->job_id() != job_id) continue;
    std::shared_ptr<SharedBuffer> buffer = Lend(std::move(spare->buffer));
    spares_.erase(std::next(spare).base());
    return buffer;
  }
  // The kernel would rather kill a process than refuse shared memory, so ask first.
  if (bytes > RoomLeft()) {
    std::vector<Spare> sacrificed = std::exchange(spares_, {});
    lock.unlock();
    sacrificed.clear();
    lock.lock();
    if (const int64_t room = RoomLeft(); bytes > room) {
      return NoRoomFor(bytes, absl::StrFormat("only %.1f MiB are available on this node", room / 0x1p20));
    }
  }
  ASSIGN_OR_RETURN(std::unique_ptr<SharedBuffer> buffer, SharedBuffer::Create(next_id_++, bytes, job_id));
  return Lend(std::move(buffer));
}

int64_t BufferPool::RoomLeft() const {
  int64_t promised = 0;
  for (const SharedBuffer* buffer : lent_) promised += buffer->missing_bytes();
  for (const Spare& spare : spares_) promised += spare.buffer->missing_bytes();
  return std::max<int64_t>(0, OwnMemoryLimits().AvailableBytes() - promised);
}

int64_t BufferPool::bytes() const {
  const absl::MutexLock lock(mutex_);
  int64_t total = 0;
  for (const SharedBuffer* buffer : lent_) total += buffer->bytes();
  for (const Spare& spare : spares_) total += spare.buffer->bytes();
  return total;
}

std::shared_ptr<SharedBuffer> BufferPool::Lend(std::unique_ptr<SharedBuffer> buffer) {
  lent_.insert(buffer.get());
  return {buffer.release(), [this](SharedBuffer* returned) { Return(returned); }};
}

void BufferPool::Return(SharedBuffer* buffer) {
  const absl::MutexLock lock(mutex_);
  lent_.erase(buffer);
  spares_.push_back({.buffer = std::unique_ptr<SharedBuffer>(buffer), .since = Clock::now()});
  has_returns_ = true;
  returned_.notify_all();
}

std::vector<BufferPool::Spare> BufferPool::TakeSurplus() {
  std::vector<Spare> surplus;
  std::map<int64_t, int> kept;
  for (auto spare = spares_.rbegin(); spare != spares_.rend(); ++spare) {
    const int64_t bytes = spare->buffer->bytes();
    const int lent = std::ranges::count(lent_, bytes, &SharedBuffer::bytes);
    const int allowed = Clock::now() - spare->since < kSurplusLifetime ? 2 * lent : lent;
    if (++kept[bytes] > allowed) surplus.push_back(std::move(*spare));
  }
  std::erase_if(spares_, [](const Spare& spare) { return spare.buffer == nullptr; });
  return surplus;
}

void BufferPool::Trim(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    UniqueLock lock(mutex_);
    returned_.wait_until(lock, stop, After(kSurplusLifetime),
                         [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return std::exchange(has_returns_, false); });
    const std::vector<Spare> surplus = TakeSurplus();
    lock.unlock();
  }
}

}  // namespace muster::agent
