#include "worker/agent/process/confinement.h"

#include <link.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/files.h"
#include "common/base/locks.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/host/installation.h"
#include "common/host/secrets.h"
#include "common/job/user_variables.h"
#include "common/rpc/channel.h"
#include "worker/agent/process/environment.h"
#include "worker/agent/process/sandbox.h"
#include "worker/agent/storage/mirror.h"

namespace muster::agent {

namespace fs = std::filesystem;

namespace {

struct NodeConfinement {
  absl::Mutex mutex;
  v1::Confinement of_admins ABSL_GUARDED_BY(mutex);
  v1::Confinement of_users ABSL_GUARDED_BY(mutex);
  std::set<std::string> of_coordinator ABSL_GUARDED_BY(mutex);
  fs::path cache_dir ABSL_GUARDED_BY(mutex);
};

NodeConfinement& TheNodeConfinement() {
  static auto* const node = new NodeConfinement;
  return *node;
}

// By both names: a job might redirect a symbolic link, and an admin might renew the secret behind one.
void AddBothNames(const fs::path& path, google::protobuf::RepeatedPtrField<std::string>& list) {
  if (path.empty()) return;
  list.Add(fs::absolute(path).string());
  if (const fs::path real = RealPath(path); real != *list.rbegin()) list.Add(real.string());
}

v1::Confinement RulesForEveryJob(const NodeSecrets& secrets) {
  v1::Confinement rules;
  for (const fs::path& path : secrets.own) AddBothNames(path, *rules.mutable_state());
  for (const fs::path& root : {StateRoot(), HomeFolder() / ".local/state/muster"}) {
    AddBothNames(root, *rules.mutable_hidden());
  }
  const fs::path programs = RealPath("/proc/self/exe").parent_path();
  for (const char* name :
       {"muster", "muster-coordinator", "muster-worker", "muster-engine", "muster-ingest", "muster-track"}) {
    rules.add_read_only((programs / name).string());
    rules.add_read_only(SiblingProgram(name).string());
  }
  std::error_code error;
  for (fs::directory_iterator device("/dev", error), end; geteuid() == 0 && !error && device != end;
       device.increment(error)) {
    if (std::error_code ignored; device->is_block_file(ignored)) rules.add_hidden(device->path().string());
  }
  return rules;
}

void AddRulesForUsers(const NodeSecrets& secrets, v1::Confinement& rules) {
  const fs::path home = HomeFolder();
  for (const fs::path& path : {secrets.cache_dir, home / ".aws"}) AddBothNames(path, *rules.mutable_hidden());
  for (const auto& [name, value] : OwnVariables()) {
    if (name.starts_with("AWS_") && name.ends_with("_FILE") && IsWorkerCredential(name)) {
      AddBothNames(value, *rules.mutable_state());
    }
  }

  for (const fs::path& path : HubLoginFiles(OwnVariables())) AddBothNames(path, *rules.mutable_hidden());

  // What Muster's programs load.
  std::set<fs::path> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* folders) {
        const fs::path file = library->dlpi_name;
        if (file.is_absolute()) static_cast<std::set<fs::path>*>(folders)->insert(file.parent_path());
        return 0;
      },
      &libraries);
  // The wheel's programs are in SITE_PACKAGES/muster/bin.
  if (PackagePython()) libraries.insert(RealPath("/proc/self/exe").parent_path() / "../..");
  // The ingest helper's own package, and the interpreter on its first line.
  const fs::path helper = SiblingProgram("muster-ingest");
  if (!PackagePython()) libraries.insert(RealPath(helper).parent_path() / "../lib/muster/python");
  if (const std::string script = ReadFile(helper).value_or(""); script.starts_with("#!/")) {
    const fs::path interpreters = fs::path(script.substr(2, script.find_first_of(" \n") - 2)).parent_path();
    libraries.insert({interpreters, interpreters / "../lib"});
  }
  for (const fs::path& folder : libraries) rules.add_read_only(folder.string());

  // The usual ways to have something that is not confined run a program.
  for (const fs::path& path : std::vector<fs::path>{home / ".ssh", absl::StrCat("/run/user/", geteuid()),
                                                    "/run/docker.sock", "/run/containerd", "/run/munge"}) {
    rules.add_hidden(path.string());
  }
  for (const char* name : {".profile", ".bashrc", ".bash_profile", ".zshrc", ".config/systemd"}) {
    rules.add_read_only((home / name).string());
  }
  if (geteuid() != 0) return;
  // Root owns these, and so needs no capability to change them.
  for (const char* path : {"/run/systemd/private", "/run/dbus"}) rules.add_hidden(path);
  for (const char* path : {"/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/boot", "/var/spool", "/run/systemd",
                           "/sys", "/proc/sys", "/proc/sysrq-trigger"}) {
    rules.add_read_only(path);
  }
}

// The C library's own calls would change every thread.
absl::Status SetThreadAccount(const Account& account) {
  if (syscall(SYS_setgroups, account.groups.size(), account.groups.data()) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot act as the account ", account.name));
  }
  setfsgid(account.gid);
  setfsuid(account.uid);
  // Those calls clear it, and engines could then no longer reach the socket through /proc.
  prctl(PR_SET_DUMPABLE, 1);
  if (static_cast<uid_t>(setfsuid(-1)) == account.uid) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("cannot act as the account ", account.name));
}

}  // namespace

v1::Confinement SetUpConfinement(const NodeSecrets& secrets) {
  // Only what exists can be covered.
  MakeFolders(secrets.cache_dir).IgnoreError();
  v1::Confinement of_admins = RulesForEveryJob(secrets);
  v1::Confinement of_users = of_admins;
  AddRulesForUsers(secrets, of_users);
  std::string reason;
  for (const auto method : {v1::Confinement::METHOD_NAMESPACES, v1::Confinement::METHOD_LANDLOCK}) {
    of_users.set_method(method);
    const absl::Status works = ProbeSandbox(of_users);
    if (works.ok()) {
      of_admins.set_method(method);
      reason.clear();
      break;
    }
    absl::StrAppend(&reason, reason.empty() ? "" : ", and ", works.message());
  }
  of_users.set_method(of_admins.method());
  of_users.set_unconfined_reason(reason);
  NodeConfinement& node = TheNodeConfinement();
  const absl::MutexLock lock(node.mutex);
  node.of_admins = std::move(of_admins);
  node.of_users = of_users;
  node.cache_dir = secrets.cache_dir;
  return of_users;
}

void LearnSecrets(const v1::NodeDirective& directive) {
  NodeConfinement& node = TheNodeConfinement();
  const absl::MutexLock lock(node.mutex);
  node.of_coordinator.insert(directive.secret_paths().begin(), directive.secret_paths().end());
}

v1::Confinement ConfinementOf(const v1::JobOwner& owner) {
  NodeConfinement& node = TheNodeConfinement();
  const absl::MutexLock lock(node.mutex);
  v1::Confinement confinement = owner.admin() ? node.of_admins : node.of_users;
  *confinement.mutable_owner() = owner;
  confinement.mutable_state()->Add(node.of_coordinator.begin(), node.of_coordinator.end());
  const bool shares_cache = owner.admin() && owner.account().empty();
  const std::string own_name = absl::StrCat(owner.name(), "+", owner.account());
  const fs::path cache = shares_cache ? node.cache_dir : node.cache_dir / "owners" / own_name;
  confinement.set_cache_dir(cache.string());
  confinement.add_visible(cache.string());
  if (!node.cache_dir.empty()) {
    confinement.set_hub_dir(HubMirrorFolder(node.cache_dir, shares_cache ? kWholeMirror : own_name).string());
    confinement.add_visible(confinement.hub_dir());
  }
  // Any job may name any object that the worker can read.
  confinement.add_visible(storage::MirrorFolder(node.cache_dir, kWholeMirror, "").parent_path().string());
  return confinement;
}

absl::StatusOr<std::unique_ptr<OwnerRights>> OwnerRights::Take(const v1::JobOwner& owner,
                                                               const std::string& output_dir) {
  if (output_dir.empty() || IsRemote(output_dir)) return nullptr;
  v1::Confinement confinement = ConfinementOf(owner);
  confinement.clear_visible();
  ASSIGN_OR_RETURN(const std::optional<Account> account, FindAccount(owner.account()));
  std::unique_ptr<OwnerRights> rights(new OwnerRights(FindOffLimits(confinement)));
  if (geteuid() == 0 && (account || !owner.admin())) rights->capabilities_ = Capabilities::OfThread();
  if (account) {
    Account& own = rights->account_.emplace(Account{.uid = geteuid(), .gid = getegid()});
    own.groups.resize(getgroups(0, nullptr));
    own.groups.resize(getgroups(static_cast<int>(own.groups.size()), own.groups.data()));
    RETURN_IF_ERROR(SetThreadAccount(*account));
  }
  if (rights->capabilities_) RETURN_IF_ERROR(Capabilities{.permitted = rights->capabilities_->permitted}.Apply());
  RETURN_IF_ERROR(WithContext(rights->limits_.Check(RealPath(output_dir), output_dir, true), "output_dir"));
  return rights;
}

OwnerRights::~OwnerRights() {
  // Going back needs only what the thread is still permitted.
  if (capabilities_) capabilities_->Apply().IgnoreError();
  if (account_) SetThreadAccount(*account_).IgnoreError();
  SetThreadOffLimits(outer_limits_);
}

}  // namespace muster::agent
