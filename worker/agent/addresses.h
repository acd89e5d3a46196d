// Where a worker listens, and the address that it gives to others.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace muster::agent {

struct HostPort {
  // An IPv6 address has no brackets here.
  std::string host;
  int port = 0;

  std::string ToString() const;
};

absl::StatusOr<HostPort> ParseHostPort(std::string_view address);

struct PeerAddresses {
  HostPort listen;
  std::string advertised_host;
};

// What the two flags leave open becomes this machine's address on the route to the coordinator. It sends nothing.
// UNAVAILABLE: the coordinator's name is unknown, or there is no route yet.
absl::StatusOr<PeerAddresses> ChoosePeerAddresses(std::string_view coordinator, std::string_view listen_flag,
                                                  std::string_view advertise_flag);

}  // namespace muster::agent
