// Hands an open file to another process, over a Unix socket that keeps packets apart.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <string>

#include "common/base/files.h"

namespace muster {

// Where an engine has its end of the socket on which it asks for a Buffer's `path`, and is sent that memory.
inline constexpr int kEngineBufferFd = 3;

struct DescriptorPacket {
  char byte = 0;
  iovec data{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> room{};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1, .msg_control = room.data(), .msg_controllen = room.size()};
};

// Never blocks, and says whether it was sent. If `file` is not valid, the packet holds none.
inline bool SendDescriptor(int socket, const Fd& file, std::string text = "") {
  DescriptorPacket packet;
  if (!text.empty()) packet.data = {.iov_base = text.data(), .iov_len = text.size()};
  const cmsghdr header{.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int fd = file.get();
  std::memcpy(packet.room.data(), &header, sizeof(header));
  std::memcpy(packet.room.data() + CMSG_LEN(0), &fd, sizeof(fd));
  if (!file.valid()) packet.message.msg_controllen = 0;
  return sendmsg(socket, &packet.message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
}

// Not valid if none was sent, or the sender has gone.
inline Fd ReceiveDescriptor(int socket) {
  DescriptorPacket packet;
  int fd = -1;
  if (TEMP_FAILURE_RETRY(recvmsg(socket, &packet.message, MSG_CMSG_CLOEXEC)) == 1 &&
      packet.message.msg_controllen > 0) {
    std::memcpy(&fd, packet.room.data() + CMSG_LEN(0), sizeof(fd));
  }
  return Fd(fd);
}

}  // namespace muster
