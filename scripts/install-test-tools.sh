#!/usr/bin/env bash
# Installs the system programs that some tests need and otherwise skip without: a browser, network namespaces and an
# ssh server. It does nothing unless it runs as root on a system with apt.
set -euo pipefail

missing=()
command -v chromium >/dev/null || missing+=(chromium)
command -v ip >/dev/null || missing+=(iproute2)
[[ -x /usr/sbin/sshd ]] || missing+=(openssh-server)
if ((${#missing[@]} > 0 && EUID == 0)) && command -v apt-get >/dev/null; then
  apt-get update -qq
  # RUNLEVEL=1 keeps the packages from starting their services.
  RUNLEVEL=1 DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}"
fi
