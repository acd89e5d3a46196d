#include "worker/agent/addresses.h"

#include <netdb.h>
#include <sys/socket.h>

#include <array>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/files.h"
#include "proto/status.h"

namespace muster::agent {

namespace {

std::string_view WithoutBrackets(std::string_view host) { return absl::StripSuffix(absl::StripPrefix(host, "["), "]"); }

bool IsWildcard(std::string_view host) { return host == "0.0.0.0" || host == "::"; }

absl::StatusOr<std::string> LocalAddressTowards(const HostPort& target) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(target.host.c_str(), absl::StrCat(target.port).c_str(), &hints, &found)) {
    return absl::UnavailableError(absl::StrCat("cannot look up ", target.host, ": ", gai_strerror(error)));
  }
  const absl::Cleanup release = [&] { freeaddrinfo(found); };
  // IPv4 first, so that all nodes choose one family where a name has both.
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family != family) continue;
      // Connecting a datagram socket only picks the route.
      const Fd probe(socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
      sockaddr_storage local{};
      auto* local_address = reinterpret_cast<sockaddr*>(&local);
      socklen_t size = sizeof(local);
      std::array<char, NI_MAXHOST> text{};
      if (connect(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0 &&
          getsockname(probe.get(), local_address, &size) == 0 &&
          getnameinfo(local_address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
        return text.data();
      }
    }
  }
  return absl::UnavailableError(absl::StrCat("there is no route to ", target.host));
}

}  // namespace

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

absl::StatusOr<HostPort> ParseHostPort(std::string_view address) {
  const size_t colon = address.rfind(':');
  HostPort parsed{.host = std::string(WithoutBrackets(address.substr(0, colon)))};
  const bool bare_ipv6 = absl::StrContains(parsed.host, ':') && !address.starts_with('[');
  if (colon == std::string_view::npos || parsed.host.empty() || bare_ipv6 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &parsed.port) || parsed.port < 0 || parsed.port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat("\"", address, "\" is not HOST:PORT, such as 10.0.0.5:7470"));
  }
  return parsed;
}

absl::StatusOr<PeerAddresses> ChoosePeerAddresses(std::string_view coordinator, std::string_view listen_flag,
                                                  std::string_view advertise_flag) {
  const absl::StatusOr<HostPort> target = ParseHostPort(coordinator);
  RETURN_IF_ERROR(WithContext(target.status(), "--coordinator"));
  PeerAddresses addresses{.advertised_host = std::string(WithoutBrackets(advertise_flag))};
  if (ParseHostPort(advertise_flag).ok() || IsWildcard(addresses.advertised_host)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--advertise: \"", advertise_flag, "\" must be a host that other nodes can reach, with no port"));
  }
  if (listen_flag.empty()) {
    ASSIGN_OR_RETURN(addresses.listen.host, LocalAddressTowards(*target));
  } else {
    const absl::StatusOr<HostPort> listen = ParseHostPort(listen_flag);
    RETURN_IF_ERROR(WithContext(listen.status(), "--listen"));
    addresses.listen = *listen;
  }
  if (addresses.advertised_host.empty()) addresses.advertised_host = addresses.listen.host;
  if (IsWildcard(addresses.advertised_host)) {
    ASSIGN_OR_RETURN(addresses.advertised_host, LocalAddressTowards(*target));
  }
  return addresses;
}

}  // namespace muster::agent
