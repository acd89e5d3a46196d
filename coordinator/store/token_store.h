// Tokens, live and revoked, in the coordinator's database. It never sees a secret.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/client.pb.h"

namespace muster::coordinator {

class Database;

struct StoredToken {
  v1::Token token;
  std::string hash;
};

class TokenStore {
 public:
  explicit TokenStore(Database& database) : database_(database) {}

  absl::StatusOr<std::vector<StoredToken>> Load();
  // Adds the token, or replaces the one with its hash. It is on disk when this returns.
  absl::Status Put(const StoredToken& stored);

 private:
  Database& database_;
};

}  // namespace muster::coordinator
