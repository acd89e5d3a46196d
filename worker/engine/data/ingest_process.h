// One run of `muster-ingest rows`, whose protocol is in python/muster/ingest/rows.py.
#pragma once

#include <sys/types.h>

#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/files.h"

namespace muster {

// The process is killed with this object, or with the thread that started it. Its calls fail with INVALID_ARGUMENT if
// the input is at fault, FAILED_PRECONDITION if the helper is, and CANCELLED once `stop` says so.
class IngestProcess {
 public:
  // It reads `input` if that is valid, and otherwise what is sent. `work` says what it does, as in "reading it".
  static absl::StatusOr<std::unique_ptr<IngestProcess>> Start(std::vector<std::string> arguments, const Fd& input,
                                                              std::string_view work, std::stop_token stop);

  IngestProcess() = default;
  IngestProcess(const IngestProcess&) = delete;
  IngestProcess& operator=(const IngestProcess&) = delete;
  ~IngestProcess();

  absl::Status Send(std::string_view bytes);
  // Appends some of its output. False: it has finished.
  absl::StatusOr<bool> Receive(std::string& bytes);

 private:
  absl::Status Await(short event) const;
  // Once it has closed its end.
  absl::Status Reap();

  pid_t pid_ = -1;
  Fd socket_;
  Fd errors_;
  std::string work_;
  std::stop_token stop_;
};

}  // namespace muster
