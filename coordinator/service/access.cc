#include "coordinator/service/access.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/job/user_variables.h"
#include "common/rpc/channel.h"
#include "coordinator/core/limits.h"
#include "spdlog/spdlog.h"

namespace muster::coordinator {
namespace {

struct RpcRole {
  std::string_view rpc;
  v1::Role least;
};

// The core also refuses a user's change to a job that is another's.
constexpr auto kRpcRoles = std::to_array<RpcRole>({
    {"GetJob", v1::ROLE_VIEWER},           {"GetJobSpec", v1::ROLE_VIEWER}, {"ListJobs", v1::ROLE_VIEWER},
    {"ListMetrics", v1::ROLE_VIEWER},      {"ListEvents", v1::ROLE_VIEWER}, {"ListCheckpoints", v1::ROLE_VIEWER},
    {"ReadLogs", v1::ROLE_VIEWER},         {"ListNodes", v1::ROLE_VIEWER},  {"WatchJob", v1::ROLE_VIEWER},
    {"GetDashboardLink", v1::ROLE_VIEWER},

    {"SubmitJob", v1::ROLE_USER},          {"CancelJob", v1::ROLE_USER},    {"PauseJob", v1::ROLE_USER},
    {"ResumeJob", v1::ROLE_USER},          {"ResizeJob", v1::ROLE_USER},    {"DeleteJob", v1::ROLE_USER},
    {"ProfileJob", v1::ROLE_USER},         {"ContinueJob", v1::ROLE_USER},  {"SubmitJobs", v1::ROLE_USER},

    {"DrainNode", v1::ROLE_ADMIN},         {"CordonNode", v1::ROLE_ADMIN},  {"Backup", v1::ROLE_ADMIN},
    {"CreateToken", v1::ROLE_ADMIN},       {"ListTokens", v1::ROLE_ADMIN},  {"RevokeToken", v1::ROLE_ADMIN},

    {"Connect", v1::ROLE_WORKER},          {"SetKey", v1::ROLE_WORKER},     {"GetKeys", v1::ROLE_WORKER},
    {"FindSources", v1::ROLE_WORKER},      {"AppendLogs", v1::ROLE_WORKER}, {"ReadMetrics", v1::ROLE_WORKER},
    {"GetJobFiles", v1::ROLE_WORKER},
});

constexpr const char* kAdminTokenName = "admin";

// Secrets are 256 random bits, so a salt or a slow hash would add nothing.
std::string HashFor(std::string_view purpose, std::string_view secret) {
  const std::string text = absl::StrCat("muster ", purpose, ":", secret);
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString(digest);
}

std::string TwinOf(std::string_view secret) { return HashFor("viewer", secret); }
std::string StoredHashOfTwin(std::string_view twin) { return HashFor("stored", twin); }

bool RoleIncludes(v1::Role held, v1::Role least) {
  return least != v1::ROLE_UNSPECIFIED &&
         (held == least || held == v1::ROLE_ADMIN || (held == v1::ROLE_USER && least == v1::ROLE_VIEWER));
}

absl::Status TokenWasRevoked(const std::string& name) {
  return absl::UnauthenticatedError(absl::StrCat("the token '", name, "' was revoked"));
}

absl::Status CheckTokenName(const std::string& name) {
  constexpr size_t kLongestName = 64;
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '@' || c == '-'; };
  if (!name.empty() && name.size() <= kLongestName && absl::ascii_isalnum(name[0]) &&
      std::ranges::all_of(name, allowed)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("'", absl::CHexEscape(name.substr(0, 2 * kLongestName)),
                                                 "' cannot name a token; use up to ", kLongestName,
                                                 " letters, digits and . _ @ -, starting with a letter or digit"));
}

absl::Status CheckAccountName(const std::string& account, v1::Role role) {
  if (account.empty()) return absl::OkStatus();
  if (!RoleIncludes(role, v1::ROLE_USER)) {
    return absl::InvalidArgumentError(
        absl::StrCat("a ", EnumName(role), " token submits no jobs, so it has no account; leave --account out"));
  }
  const auto allowed = [](char c) { return absl::ascii_isgraph(c) && c != '/' && c != ':'; };
  if (account.size() <= kMaxNameBytes / 2 && std::ranges::all_of(account, allowed)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("'", absl::CHexEscape(account.substr(0, kMaxNameBytes)),
                                                 "' cannot name an account; give what `id -un` prints on the nodes"));
}

double TokenClock() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

}  // namespace

absl::Status RequireRole(const Identity& who, v1::Role least, std::string_view action) {
  if (RoleIncludes(who.role, least)) return absl::OkStatus();
  if (least == v1::ROLE_UNSPECIFIED) return absl::PermissionDeniedError(absl::StrCat("no role may call ", action));
  return absl::PermissionDeniedError(absl::StrCat(action, " needs the role ", EnumName(least), ", and the token '",
                                                  who.name, "' has the role ", EnumName(who.role),
                                                  "; an admin makes tokens with `muster token create`"));
}

void HideEnvFrom(const Identity& who, const std::string& owner, v1::JobSpec& spec) {
  if (who.role == v1::ROLE_ADMIN || (who.role == v1::ROLE_USER && who.name == owner)) return;
  for (auto& [name, value] : *spec.mutable_env()) value = kHiddenValue;
}

v1::Role LeastRole(std::string_view rpc) {
  const auto entry = std::ranges::find(kRpcRoles, rpc, &RpcRole::rpc);
  return entry == kRpcRoles.end() ? v1::ROLE_UNSPECIFIED : entry->least;
}

absl::StatusOr<std::unique_ptr<Authenticator>> Authenticator::Open(Database& database,
                                                                   const std::filesystem::path& admin_file) {
  std::unique_ptr<Authenticator> authenticator(new Authenticator(database));
  ASSIGN_OR_RETURN(const std::vector<StoredToken> tokens, authenticator->store_.Load());
  for (const StoredToken& stored : tokens) {
    const absl::MutexLock lock(authenticator->tokens_mutex_);
    authenticator->tokens_[stored.hash] = stored;
  }
  RETURN_IF_ERROR(authenticator->AdoptAdmin(admin_file));
  return authenticator;
}

absl::Status Authenticator::AdoptAdmin(const std::filesystem::path& admin_file) {
  ASSIGN_OR_RETURN(const std::string secret, ReadOrCreateToken(admin_file));
  if (Knows(secret)) {
    const absl::StatusOr<Identity> holder = Check(secret);
    if (!holder.ok() || holder->role != v1::ROLE_ADMIN) {
      spdlog::warn("{} holds no live admin token; for a new one, delete it and start again", admin_file.string());
    }
    return absl::OkStatus();
  }
  if (FindLive(kAdminTokenName)) RETURN_IF_ERROR(Revoke(kAdminTokenName).status());
  return Add(kAdminTokenName, v1::ROLE_ADMIN, secret).status();
}

absl::StatusOr<Authenticator::Match> Authenticator::Find(std::string_view token) const {
  for (const bool is_twin : {false, true}) {
    const std::string hash = is_twin ? StoredHashOfTwin(token) : StoredHashOfTwin(TwinOf(token));
    const absl::ReaderMutexLock lock(tokens_mutex_);
    const auto found = tokens_.find(hash);
    if (found == tokens_.end()) continue;
    const v1::Token& known = found->second.token;
    if (is_twin && !RoleIncludes(known.role(), v1::ROLE_VIEWER)) break;
    if (known.revoke_time() != 0) return TokenWasRevoked(known.name());
    return Match{hash, {known.name(), is_twin ? v1::ROLE_VIEWER : known.role(), known.account()}, is_twin};
  }
  return absl::UnauthenticatedError("the token is not one of this coordinator's");
}

absl::StatusOr<Identity> Authenticator::Check(std::string_view token) const {
  ASSIGN_OR_RETURN(Match match, Find(token));
  return std::move(match.identity);
}

absl::StatusOr<std::string> Authenticator::ViewerSecret(std::string_view token) const {
  ASSIGN_OR_RETURN(const Match match, Find(token));
  return match.is_twin ? std::string(token) : TwinOf(token);
}

Authenticator::Subscription Authenticator::OnRevoke(std::string_view token, Ender end) {
  // Revoke marks the token and then takes this lock, so either Find fails or Revoke sees the entry.
  UniqueLock lock(enders_mutex_);
  const absl::StatusOr<Match> match = Find(token);
  if (!match.ok()) {
    lock.unlock();
    end(match.status());
    return nullptr;
  }
  const std::pair key(match->hash, ++last_ender_);
  enders_[key] = std::move(end);
  return {nullptr, [this, key](void*) {
            const absl::MutexLock erasing(enders_mutex_);
            enders_.erase(key);
          }};
}

bool Authenticator::Knows(std::string_view secret) const {
  const absl::ReaderMutexLock lock(tokens_mutex_);
  return tokens_.contains(StoredHashOfTwin(TwinOf(secret))) || tokens_.contains(StoredHashOfTwin(secret));
}

std::optional<StoredToken> Authenticator::FindLive(const std::string& name) const {
  const absl::ReaderMutexLock lock(tokens_mutex_);
  for (const auto& [hash, stored] : tokens_) {
    if (stored.token.name() == name && stored.token.revoke_time() == 0) return stored;
  }
  return std::nullopt;
}

absl::Status Authenticator::Keep(const StoredToken& stored) {
  RETURN_IF_ERROR(store_.Put(stored));
  const absl::MutexLock lock(tokens_mutex_);
  tokens_[stored.hash] = stored;
  return absl::OkStatus();
}

absl::StatusOr<v1::Token> Authenticator::Add(const std::string& name, v1::Role role, std::string_view secret,
                                             const std::string& account) {
  const absl::MutexLock changing(change_mutex_);
  if (FindLive(name)) {
    return absl::AlreadyExistsError(
        absl::StrCat("a live token is named '", name, "' already; revoke it first, or choose another name"));
  }
  StoredToken stored{.hash = StoredHashOfTwin(TwinOf(secret))};
  stored.token.set_name(name);
  stored.token.set_role(role);
  stored.token.set_account(account);
  stored.token.set_create_time(TokenClock());
  RETURN_IF_ERROR(Keep(stored));
  spdlog::info("made the token '{}', with the role {}", name, EnumName(role));
  return stored.token;
}

absl::StatusOr<v1::Token> Authenticator::Create(const std::string& name, v1::Role role, const std::string& account) {
  RETURN_IF_ERROR(CheckTokenName(name));
  if (role == v1::ROLE_UNSPECIFIED || !v1::Role_IsValid(role)) {
    return absl::InvalidArgumentError("a token needs a role: viewer, user, worker or admin");
  }
  RETURN_IF_ERROR(CheckAccountName(account, role));
  ASSIGN_OR_RETURN(const std::string secret, DrawToken());
  ASSIGN_OR_RETURN(v1::Token token, Add(name, role, secret, account));
  token.set_secret(secret);
  return token;
}

absl::StatusOr<v1::Token> Authenticator::Revoke(const std::string& name) {
  const absl::MutexLock changing(change_mutex_);
  const std::optional<StoredToken> live = FindLive(name);
  if (!live) {
    return absl::NotFoundError(
        absl::StrCat("no live token is named '", name.substr(0, kMaxNameBytes), "'; `muster token list` shows them"));
  }
  StoredToken revoked = *live;
  revoked.token.set_revoke_time(TokenClock());
  RETURN_IF_ERROR(Keep(revoked));
  spdlog::info("revoked the token '{}'", name);

  std::vector<Ender> enders;
  UniqueLock lock(enders_mutex_);
  for (auto entry = enders_.lower_bound({revoked.hash, 0});
       entry != enders_.end() && entry->first.first == revoked.hash; entry = enders_.erase(entry)) {
    enders.push_back(std::move(entry->second));
  }
  lock.unlock();
  for (const Ender& end : enders) end(TokenWasRevoked(name));
  return revoked.token;
}

v1::ListTokensResponse Authenticator::List() const {
  v1::ListTokensResponse response;
  const absl::ReaderMutexLock lock(tokens_mutex_);
  for (const auto& [hash, stored] : tokens_) *response.add_tokens() = stored.token;
  std::ranges::sort(*response.mutable_tokens(), {}, &v1::Token::create_time);
  return response;
}

}  // namespace muster::coordinator
