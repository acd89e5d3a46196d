#include "coordinator/http/webhook.h"

#include <httplib.h>
#include <openssl/hmac.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/base/json.h"
#include "common/host/installation.h"
#include "coordinator/service/loop.h"
#include "spdlog/spdlog.h"

namespace muster::coordinator {
namespace {

constexpr size_t kMaxWaitingNotices = 1000;
constexpr std::chrono::seconds kConnectLimit{3}, kAnswerLimit{10};
// The pauses double from a second, so the last try comes some eight minutes after the first.
constexpr int kTries = 10;
constexpr int kLongestRetryAfterSeconds = 300;

size_t EndOfOrigin(const std::string& url) {
  return std::min(url.find_first_of("/?#", url.find("://") + 3), url.size());
}

// Slack reads mentions and links between angle brackets, and markup unless it is told not to.
std::string BodyOf(const Notice& notice) {
  const std::string text =
      absl::StrReplaceAll(absl::StrCat(notice.job_name, " (", notice.job_id, "): ", notice.message),
                          {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
  return absl::StrFormat(
      R"({"text":%s,"mrkdwn":false,"parse":"none","unfurl_links":false,"event":%s,"message":%s,"time":%.3f,)"
      R"("job":{"id":%s,"name":%s,"owner":%s,"step":%d}})",
      JsonString(text), JsonString(notice.kind), JsonString(notice.message), notice.time, JsonString(notice.job_id),
      JsonString(notice.job_name), JsonString(notice.owner), notice.step);
}

httplib::Headers SignedHeaders(const std::string& id, const std::string& body, const std::string& secret) {
  const std::string time = absl::StrCat(absl::ToUnixSeconds(absl::Now())),
                    text = absl::StrCat(id, ".", time, ".", body);
  std::array<unsigned char, 32> digest{};
  HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data(), nullptr);
  return {{"webhook-id", id},
          {"webhook-timestamp", time},
          {"webhook-signature", "v1," + absl::Base64Escape(std::string(digest.begin(), digest.end()))}};
}

}  // namespace

absl::Status CheckWebhookUrl(const std::string& url) {
  const bool printable = std::ranges::all_of(url, [](char c) { return absl::ascii_isgraph(c); });
  if (printable && (url.starts_with("https://") || url.starts_with("http://"))) {
    const std::string origin = url.substr(0, EndOfOrigin(url));
    if (!origin.ends_with("//") && !absl::StrContains(origin, '@') && httplib::Client(origin).is_valid())
      return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "give a URL that starts with https:// or http:// and a host, with no account or spaces");
}

Webhook::Webhook(const std::string& url, std::string secret)
    : origin_(url.substr(0, EndOfOrigin(url))), path_(url.substr(origin_.size())), secret_(std::move(secret)) {
  path_.erase(std::min(path_.find('#'), path_.size()));
  if (!path_.starts_with('/')) path_.insert(0, "/");
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void Webhook::Post(const Notice& notice) {
  const absl::MutexLock lock(mutex_);
  if (waiting_.size() == kMaxWaitingNotices) waiting_.pop_front();
  waiting_.push_back(notice);
  changed_.notify_all();
}

void Webhook::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    UniqueLock lock(mutex_);
    if (!changed_.wait(lock, stop, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !waiting_.empty(); }))
      return;
    const Notice notice = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    Deliver(notice, stop);
  }
}

void Webhook::Deliver(const Notice& notice, const std::stop_token& stop) {
  httplib::Client client(origin_);
  client.set_connection_timeout(kConnectLimit);
  client.set_read_timeout(kAnswerLimit);
  client.set_write_timeout(kAnswerLimit);
  client.set_max_timeout(kAnswerLimit);
  client.set_path_encode(false);
  if (const std::string authorities = SystemCaBundle(); !authorities.empty()) client.set_ca_cert_path(authorities);
  const std::stop_callback cut_short(stop, [&] { client.stop(); });
  const std::string id = absl::StrCat("msg_", RandomName(24)), body = BodyOf(notice);
  for (int tried = 1; !stop.stop_requested(); ++tried) {
    const httplib::Result result = client.Post(path_, SignedHeaders(id, body, secret_), body, "application/json");
    if (result && result->status / 100 == 2) return;
    const bool may_pass = !result || result->status >= 500 || result->status == 408 || result->status == 429;
    const bool gives_up = !may_pass || tried == kTries;
    if (tried == 1 || gives_up) {
      spdlog::warn("{}: the webhook at {} {}; {}", notice.job_id, origin_,
                   result ? absl::StrCat("answers ", result->status) : "fails: " + httplib::to_string(result.error()),
                   gives_up ? "that notice is dropped" : "trying again");
    }
    if (gives_up) return;
    int asked = 0;
    if (!result || !absl::SimpleAtoi(result->get_header_value("Retry-After"), &asked)) asked = 0;
    const std::chrono::seconds pause(std::max(1 << (tried - 1), std::min(asked, kLongestRetryAfterSeconds)));
    UniqueLock lock(mutex_);
    changed_.wait_for(lock, stop, pause, [] { return false; });
  }
}

}  // namespace muster::coordinator
