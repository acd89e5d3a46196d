#include "worker/engine/kernels/memory.h"

#include <ATen/ATen.h>
#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <new>
#include <span>

namespace muster {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMaxSpareBuffers = 5;

bool WantsOwnPages(int64_t size, const at::TensorOptions& options) {
  return options.device().is_cpu() && size * options.dtype().itemsize() >= kHugePage;
}

size_t WholeHugePages(size_t bytes) { return (bytes + kHugePage - 1) / kHugePage * kHugePage; }

// REQUIRES: `bytes` is whole huge pages.
std::span<char> MapAligned(size_t bytes) {
  void* start = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  const size_t before = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  char* aligned = static_cast<char*>(start) + before;
  if (before > 0) munmap(start, before);
  munmap(aligned + bytes, kHugePage - before);
  return {aligned, bytes};
}

// What PrepareZeros has mapped and nothing has taken. Only the step's thread uses it.
struct {
  std::span<char> pages;
  size_t ready = 0;
} prepared;

std::atomic<size_t> bytes_of_zeros = 0;

// A collective's thread may be the last to hold a buffer.
class SpareBuffers {
 public:
  at::Tensor Take(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(
        spare_, [&](const at::Tensor& spare) { return spare.numel() >= bytes && spare.numel() <= 2 * bytes; });
    if (found == spare_.end()) {
      // The new one takes the place of one that is too small, so that spares do not add to the peak.
      const auto smaller = std::ranges::find_if(spare_, [&](const at::Tensor& spare) { return spare.numel() < bytes; });
      if (smaller != spare_.end()) spare_.erase(smaller);
      return AllocateZeros(bytes, at::kByte);
    }
    at::Tensor buffer = std::move(*found);
    spare_.erase(found);
    return buffer;
  }

  void Return(at::Tensor buffer) {
    const std::lock_guard lock(mutex_);
    spare_.push_front(std::move(buffer));
    if (spare_.size() > kMaxSpareBuffers) spare_.pop_back();
  }

 private:
  std::mutex mutex_;
  std::list<at::Tensor> spare_;
};

}  // namespace

void KeepFreedMemory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}

at::Tensor AllocateZeros(int64_t size, const at::TensorOptions& options) {
  if (!WantsOwnPages(size, options)) return at::zeros({size}, options);
  const size_t bytes = size * options.dtype().itemsize();
  const size_t mapped = WholeHugePages(bytes);
  bytes_of_zeros += mapped;
  std::span<char> pages;
  if (mapped <= prepared.pages.size()) {
    pages = prepared.pages.first(mapped);
    prepared.pages = prepared.pages.subspan(mapped);
  } else {
    pages = MapAligned(mapped);
    madvise(pages.data(), bytes - bytes % kHugePage, MADV_HUGEPAGE);
  }
  return at::from_blob(pages.data(), {size}, [pages](void*) { munmap(pages.data(), pages.size()); }, options);
}

size_t BytesOfZerosSoFar() { return bytes_of_zeros; }

bool PrepareZeros(size_t bytes) {
  constexpr size_t kBytesAtOnce = 8 * kHugePage, kSmallPage = 4096;
  if (prepared.pages.size() != WholeHugePages(bytes)) {
    if (!prepared.pages.empty()) munmap(prepared.pages.data(), prepared.pages.size());
    prepared = {};
    if (bytes == 0) return true;
    prepared.pages = MapAligned(WholeHugePages(bytes));
    madvise(prepared.pages.data(), prepared.pages.size(), MADV_HUGEPAGE);
  }
  if (prepared.ready >= prepared.pages.size()) return true;
  const std::span next =
      prepared.pages.subspan(prepared.ready, std::min(kBytesAtOnce, prepared.pages.size() - prepared.ready));
  for (size_t at = 0; at < next.size(); at += kSmallPage) static_cast<volatile char&>(next[at]) = 0;
  // Such a page reads as zeros whether or not it is taken back, and the next write keeps it.
  madvise(next.data(), next.size(), MADV_FREE);
  prepared.ready += next.size();
  return false;
}

at::Tensor AllocateScratch(int64_t size, const at::TensorOptions& options) {
  if (!WantsOwnPages(size, options)) return at::empty({size}, options);
  static const auto spare = std::make_shared<SpareBuffers>();
  at::Tensor buffer = spare->Take(size * static_cast<int64_t>(options.dtype().itemsize()));
  void* data = buffer.data_ptr();
  return at::from_blob(
      data, {size}, [pool = spare, buffer](void*) mutable { pool->Return(std::move(buffer)); }, options);
}

}  // namespace muster
