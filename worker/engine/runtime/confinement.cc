#include "worker/engine/runtime/confinement.h"

#include <ATen/ATen.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <optional>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "common/host/account.h"
#include "common/host/descriptor_passing.h"
#include "common/host/secrets.h"
#include "worker/engine/runtime/errors.h"

namespace muster {
namespace {

// Set if the cache lies below a folder that the account cannot enter, as /root is.
struct CacheDoor {
  std::string folder;
  Fd fd;
};
std::optional<CacheDoor> cache_door;

std::string NameOfDescriptor(const Fd& fd) { return absl::StrCat("/proc/self/fd/", fd.get()); }

void Confine(const v1::Assignment& assignment) {
  const v1::Confinement& confinement = assignment.confinement();
  OffLimits limits = FindOffLimits(confinement);
  const std::optional<Account> account = ValueOrThrow(FindAccount(confinement.owner().account()));
  // A job that needs the cache says so itself if it is not there.
  MakeFolders(assignment.cache_dir()).IgnoreError();
  MakeFolders(confinement.cache_dir(), S_IRWXU).IgnoreError();
  if (account) {
    [[maybe_unused]] const int changed = lchown(confinement.cache_dir().c_str(), account->uid, account->gid);
    CacheDoor door{assignment.cache_dir(), OpenFile(assignment.cache_dir(), O_PATH).value_or(Fd())};
    // MKL loads its kernels on first use, from a folder that the account may not be able to read.
    at::mm(at::ones({64, 64}), at::ones({64, 64})).log_();
    ThrowIfError(BecomeAccount(*account));
    if (access(door.folder.c_str(), X_OK) != 0) cache_door = std::move(door);
  }
  if (!confinement.owner().admin()) ThrowIfError(DropCapabilities(/*admin=*/false));
  SetProcessOffLimits(std::move(limits));
}

}  // namespace

void ConfineEngine(v1::Assignment& assignment) {
  if (!HasOffLimits()) Confine(assignment);
  assignment.set_cache_dir(ThroughCache(assignment.confinement().cache_dir()));
  if (!cache_door) return;
  v1::JobSpec& spec = *assignment.mutable_spec();
  v1::DataSpec& data = *spec.mutable_data();
  if (spec.model().has_from()) spec.mutable_model()->set_from(ThroughCache(spec.model().from()));
  if (data.has_tokenizer()) data.set_tokenizer(ThroughCache(data.tokenizer()));
  if (data.chat().has_jinja()) data.mutable_chat()->set_jinja(ThroughCache(data.chat().jinja()));
  for (auto* entries : {data.mutable_train(), data.mutable_eval()}) {
    for (std::string& entry : *entries) entry = ThroughCache(entry);
  }
}

std::string ThroughCache(const std::string& path) {
  if (!cache_door || !path.starts_with(cache_door->folder) || !IsWithin(path, cache_door->folder)) return path;
  return NameOfDescriptor(cache_door->fd) + path.substr(cache_door->folder.size());
}

HeldBuffer::HeldBuffer(const v1::Buffer& buffer) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  if (send(kEngineBufferFd, buffer.path().data(), buffer.path().size(), MSG_NOSIGNAL) > 0) {
    fd = ReceiveDescriptor(kEngineBufferFd);
  }
  if (!fd.valid()) throw std::runtime_error("the worker did not hand over the memory of a snapshot");
  path = NameOfDescriptor(fd);
}

}  // namespace muster
