#include "worker/engine/runtime/confinement.h"

#include <ATen/ATen.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/formats/remote.h"
#include "common/host/account.h"
#include "common/host/descriptor_passing.h"
#include "common/host/secrets.h"
#include "common/job/keys/keys.h"
#include "common/job/remote_keys.h"
#include "worker/engine/runtime/errors.h"

namespace muster {
namespace {

// For a part of the cache that lies below a folder which the account cannot enter, as /root is.
struct CacheDoor {
  std::string folder;
  Fd fd;
};
// The innermost comes first.
std::vector<CacheDoor> cache_doors;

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
    MakeHubMirror(confinement.hub_dir()).IgnoreError();
    for (const std::string& folder : {confinement.hub_dir(), assignment.cache_dir()}) {
      cache_doors.push_back({folder, OpenFile(folder, O_PATH).value_or(Fd())});
    }
    // MKL loads its kernels on first use, from a folder that the account may not be able to read.
    at::mm(at::ones({64, 64}), at::ones({64, 64})).log_();
    ThrowIfError(BecomeAccount(*account));
    std::erase_if(cache_doors, [](const CacheDoor& door) { return access(door.folder.c_str(), X_OK) == 0; });
  }
  if (!confinement.owner().admin()) ThrowIfError(DropCapabilities(/*admin=*/false));
  SetProcessOffLimits(std::move(limits));
}

}  // namespace

void ConfineEngine(v1::Assignment& assignment) {
  if (!HasOffLimits()) Confine(assignment);
  assignment.set_cache_dir(ThroughCache(assignment.confinement().cache_dir()));
  assignment.set_mirror_dir(ThroughCache(assignment.mirror_dir()));
  assignment.mutable_confinement()->set_hub_dir(ThroughCache(assignment.confinement().hub_dir()));
  RewritePaths(assignment.mutable_spec(), [](const std::string& key, const std::string& path) {
    return RanksRead(key) ? ThroughCache(path) : path;
  });
}

std::string ThroughCache(const std::string& path) {
  for (const auto& [folder, fd] : cache_doors) {
    if (path.starts_with(folder) && IsWithin(path, folder)) return NameOfDescriptor(fd) + path.substr(folder.size());
  }
  return path;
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
