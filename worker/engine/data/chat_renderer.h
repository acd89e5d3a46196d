// Has the ingest helper turn rows and messages into text with a job's chat template.
#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/data/ingest_process.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {

// For one thread. After an error it is of no more use.
class ChatRenderer {
 public:
  // `preferences`: each row must give a chosen and a rejected conversation.
  static absl::StatusOr<ChatRenderer> Start(const v1::DataSpec& data, bool preferences, const Tokenizer& tokenizer,
                                            std::stop_token stop = {});

  // Each request ends with a newline. REQUIRES: all earlier ones have been answered.
  absl::Status Ask(std::string_view requests);
  // To the next request. INVALID_ARGUMENT: the row or the template is at fault.
  absl::StatusOr<nlohmann::json> NextAnswer();

  // Those of data.chat.variables that the template never reads.
  const std::vector<std::string>& unread_variables() const { return unread_variables_; }

 private:
  std::unique_ptr<IngestProcess> process_;
  std::string received_;
  // Where the next answer starts in `received_`.
  size_t next_ = 0;
  std::vector<std::string> unread_variables_;
};

// INVALID_ARGUMENT if there are any of these, which the template wrote and the tokenizer would cut up.
absl::Status RefuseLackingMarkers(const std::vector<std::string>& markers);

}  // namespace muster
