// Posts notices to one URL, in order, from a thread of its own. docs/webhooks.md describes what arrives.
#pragma once

#include <condition_variable>
#include <deque>
#include <stop_token>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "common/base/locks.h"
#include "coordinator/core/decision.h"

namespace muster::coordinator {

// INVALID_ARGUMENT unless it is http:// or https://. No message holds a URL's path, which is often its secret.
absl::Status CheckWebhookUrl(const std::string& url);

class Webhook {
 public:
  // REQUIRES: the URL has been checked.
  Webhook(const std::string& url, std::string secret);

  // Never blocks. If too many wait, the oldest is dropped.
  void Post(const Notice& notice);

 private:
  void Run(const std::stop_token& stop);
  void Deliver(const Notice& notice, const std::stop_token& stop);

  // The scheme and the authority, and all that follows.
  std::string origin_;
  std::string path_;
  const std::string secret_;
  absl::Mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Notice> waiting_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace muster::coordinator
