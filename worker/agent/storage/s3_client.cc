// The only file that sees the AWS SDK.
#include <aws/core/Aws.h>
#include <aws/core/auth/AWSCredentialsProviderChain.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/config/ConfigAndCredentialsCacheManager.h>
#include <aws/core/utils/HashingUtils.h>
#include <aws/core/utils/stream/PreallocatedStreamBuf.h>
#include <aws/s3/S3Client.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/host/installation.h"
#include "worker/agent/storage/object_store.h"

namespace muster::storage {
namespace {

namespace s3 = Aws::S3::Model;
using Aws::S3::S3Client;

// An outage shows in status only once a call has failed, so a call gives up early and its caller tries again.
constexpr int kRetriesOfARequest = 3;
constexpr int kRetryScaleMilliseconds = 100;
constexpr int kConnectMilliseconds = 5'000;
constexpr int kStallMilliseconds = 20'000;
// Joining an upload's parts may take minutes, and the blanks that a server sends meanwhile are too few to count.
constexpr int kJoiningStallMilliseconds = 300'000;
constexpr int kMaxConnections = 64;

// The first of the variables that is set, or else the key of the profile.
std::string AwsSetting(std::initializer_list<const char*> variables, const char* profile_key) {
  for (const char* variable : variables) {
    if (const char* value = std::getenv(variable); value != nullptr && *value != '\0') return value;
  }
  return Aws::Config::GetCachedConfigValue(profile_key);
}

absl::StatusOr<Aws::S3::S3ClientConfiguration> ConfigureS3() {
  // It would otherwise ask the instance metadata service for a region, which takes seconds where there is none.
  Aws::S3::S3ClientConfiguration config(Aws::Client::ClientConfigurationInitValues{.shouldDisableIMDS = true});
  // That also turned off the keys of an instance's role.
  config.credentialProviderConfig.imdsConfig.disableImds = false;
  // This SDK, unlike AWS's others and its command line, would put AWS_DEFAULT_REGION first.
  if (const std::string region = AwsSetting({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region"); !region.empty()) {
    config.region = config.credentialProviderConfig.region = region;
  }
  config.endpointOverride = AwsSetting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, "endpoint_url");
  config.caFile = AwsSetting({"AWS_CA_BUNDLE"}, "ca_bundle");
  if (config.caFile.empty()) config.caFile = SystemCaBundle();
  const std::string style = AwsSetting({"MUSTER_S3_ADDRESSING"}, "addressing_style");
  if (!style.empty() && style != "auto" && style != "path" && style != "virtual") {
    return absl::FailedPreconditionError(
        absl::StrCat("MUSTER_S3_ADDRESSING is \"", style, "\"; set it to path, virtual or auto"));
  }
  config.useVirtualAddressing = style == "virtual" || (style != "path" && config.endpointOverride.empty());
  // Many servers refuse the trailing checksums that the SDK prefers. Content-MD5 guards each upload instead.
  config.checksumConfig.requestChecksumCalculation = Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  config.checksumConfig.responseChecksumValidation = Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  config.retryStrategy =
      std::make_shared<Aws::Client::DefaultRetryStrategy>(kRetriesOfARequest, kRetryScaleMilliseconds);
  config.connectTimeoutMs = kConnectMilliseconds;
  config.requestTimeoutMs = kStallMilliseconds;
  config.maxConnections = kMaxConnections;
  config.disableExpectHeader = true;
  return config;
}

bool HaveKeysExpired(const Aws::S3::S3Error& error) {
  return error.GetExceptionName() == "ExpiredToken" || error.GetExceptionName() == "TokenRefreshRequired";
}

absl::StatusCode CodeOfS3Error(const Aws::S3::S3Error& error, bool has_body) {
  const int http = static_cast<int>(error.GetResponseCode());
  if (http == 401 || http == 403 || HaveKeysExpired(error)) return absl::StatusCode::kPermissionDenied;
  if (http == 404 && (error.GetExceptionName() == "NoSuchKey" || !has_body)) return absl::StatusCode::kNotFound;
  if (error.GetExceptionName() == "NoSuchUpload" || http == 412) return absl::StatusCode::kAborted;
  // The SDK goes by the error's name, and other servers have their own names for "too slow" and "too many".
  const bool may_pass = error.ShouldRetry() || http < 300 || http == 408 || http == 429 || http >= 500;
  return may_pass ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition;
}

std::pair<std::string, std::string> BucketAndKey(std::string_view url) {
  return absl::StrSplit(absl::StripPrefix(url, kS3Scheme), absl::MaxSplits('/', 1));
}

template <typename Request>
Request RequestAbout(const std::string& url) {
  const auto [bucket, key] = BucketAndKey(url);
  Request request;
  request.SetBucket(bucket);
  request.SetKey(key);
  return request;
}

// Sends the caller's bytes without copying them.
class RequestBody {
 public:
  explicit RequestBody(std::string_view bytes)
      : buffer_(reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data())), bytes.size()),
        bytes_(std::ssize(bytes)) {}

  template <typename Request>
  void AddTo(Request& request) {
    const auto stream = std::make_shared<Aws::IOStream>(&buffer_);
    request.SetContentMD5(Aws::Utils::HashingUtils::Base64Encode(Aws::Utils::HashingUtils::CalculateMD5(*stream)));
    request.SetContentLength(bytes_);
    request.SetBody(stream);
  }

 private:
  Aws::Utils::Stream::PreallocatedStreamBuf buffer_;
  int64_t bytes_;
};

class S3Store : public ObjectStore {
 public:
  S3Store() {
    Aws::InitAPI(options_);
    absl::StatusOr<Aws::S3::S3ClientConfiguration> config = ConfigureS3();
    configured_ = config.status();
    if (!config.ok()) return;
    endpoint_ = config->endpointOverride.empty() ? "Amazon S3" : config->endpointOverride;
    region_ = config->region;
    const auto keys = std::make_shared<Aws::Auth::DefaultAWSCredentialsProviderChain>(config->credentialProviderConfig);
    client_.emplace(keys, nullptr, *config);
    config->requestTimeoutMs = kJoiningStallMilliseconds;
    joining_client_.emplace(keys, nullptr, *config);
  }

  std::string endpoint() const override { return endpoint_; }

  absl::StatusOr<Listing> List(const std::string& prefix, Depth depth) override {
    const auto [bucket, key] = BucketAndKey(prefix);
    const std::string root = absl::StrCat(kS3Scheme, bucket, "/");
    s3::ListObjectsV2Request request;
    request.SetBucket(bucket);
    request.SetPrefix(key);
    if (depth == Depth::kOneLevel) request.SetDelimiter("/");
    Listing listing;
    while (true) {
      ASSIGN_OR_RETURN(const auto page, Send("list", prefix, &S3Client::ListObjectsV2, request));
      for (const s3::Object& object : page.GetContents()) {
        listing.objects.push_back({.url = root + object.GetKey(),
                                   .bytes = object.GetSize(),
                                   .modified = object.GetLastModified().SecondsWithMSPrecision(),
                                   .etag = object.GetETag()});
      }
      for (const s3::CommonPrefix& folder : page.GetCommonPrefixes()) {
        listing.folders.push_back(absl::StrCat(root, absl::StripSuffix(folder.GetPrefix(), "/")));
      }
      // A reply that was cut off, or that came from something else, parses as a listing with nothing in it.
      const std::string& next = page.GetNextContinuationToken();
      if (page.GetName().empty() ||
          (page.GetIsTruncated() && (next.empty() || next == request.GetContinuationToken()))) {
        return absl::UnavailableError(absl::StrCat(Failure("list", prefix), "the reply is not a whole listing"));
      }
      if (!page.GetIsTruncated()) break;
      request.SetContinuationToken(next);
    }
    // What is listed may then be removed.
    const auto stray =
        std::ranges::find_if(listing.objects, [&](const Object& object) { return !object.url.starts_with(prefix); });
    if (stray == listing.objects.end()) return listing;
    return absl::FailedPreconditionError(
        absl::StrCat(Failure("list", prefix), "the reply names ", stray->url, ", which is not below it"));
  }

  absl::StatusOr<Object> Describe(const std::string& url) override {
    const auto request = RequestAbout<s3::HeadObjectRequest>(url);
    ASSIGN_OR_RETURN(const auto head, Send("find", url, &S3Client::HeadObject, request));
    return Object{.url = url,
                  .bytes = head.GetContentLength(),
                  .modified = head.GetLastModified().SecondsWithMSPrecision(),
                  .etag = head.GetETag()};
  }

  absl::StatusOr<std::string> Get(const Object& object, int64_t start, int64_t bytes) override {
    auto request = RequestAbout<s3::GetObjectRequest>(object.url);
    request.SetRange(absl::StrCat("bytes=", start, "-", start + bytes - 1));
    if (!object.etag.empty()) request.SetIfMatch(object.etag);
    ASSIGN_OR_RETURN(const auto reply, Send("read", object.url, &S3Client::GetObject, request));
    std::string data(bytes, '\0');
    // Not by Content-Length, which a reply in chunks lacks.
    if (reply.GetBody().read(data.data(), bytes) && reply.GetBody().peek() == EOF) return data;
    return absl::UnavailableError(
        absl::StrCat(Failure("read", object.url), "the reply does not have the ", bytes, " bytes that were asked for"));
  }

  absl::Status Put(const std::string& url, std::string_view bytes) override {
    RequestBody body(bytes);
    auto request = RequestAbout<s3::PutObjectRequest>(url);
    request.SetContentType("application/octet-stream");
    body.AddTo(request);
    return Send("write", url, &S3Client::PutObject, request).status();
  }

  absl::Status Delete(const std::string& url) override {
    const auto request = RequestAbout<s3::DeleteObjectRequest>(url);
    const absl::Status status = Send("remove", url, &S3Client::DeleteObject, request).status();
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  absl::StatusOr<std::string> BeginUpload(const std::string& url) override {
    auto request = RequestAbout<s3::CreateMultipartUploadRequest>(url);
    request.SetContentType("application/octet-stream");
    ASSIGN_OR_RETURN(const auto reply, Send("write", url, &S3Client::CreateMultipartUpload, request));
    return Confirmed(url, reply.GetUploadId());
  }

  absl::StatusOr<std::string> PutPart(const std::string& url, const std::string& upload, int number,
                                      std::string_view bytes) override {
    RequestBody body(bytes);
    auto request = RequestAbout<s3::UploadPartRequest>(url);
    request.SetUploadId(upload);
    request.SetPartNumber(number);
    body.AddTo(request);
    ASSIGN_OR_RETURN(const auto reply, Send("write", url, &S3Client::UploadPart, request));
    return Confirmed(url, reply.GetETag());
  }

  absl::Status FinishUpload(const std::string& url, const std::string& upload,
                            const std::vector<std::string>& etags) override {
    s3::CompletedMultipartUpload parts;
    for (int i = 0; i < std::ssize(etags); ++i) {
      parts.AddParts(s3::CompletedPart().WithPartNumber(i + 1).WithETag(etags[i]));
    }
    auto request = RequestAbout<s3::CompleteMultipartUploadRequest>(url);
    request.SetUploadId(upload);
    request.SetMultipartUpload(std::move(parts));
    ASSIGN_OR_RETURN(const auto reply, Send("write", url, &S3Client::CompleteMultipartUpload, request));
    // The status 200 is sent before the outcome is known, and the SDK takes an empty body after it for success.
    return Confirmed(url, reply.GetETag() + reply.GetKey()).status();
  }

  absl::Status AbortUpload(const std::string& url, const std::string& upload) override {
    auto request = RequestAbout<s3::AbortMultipartUploadRequest>(url);
    request.SetUploadId(upload);
    const absl::Status status = Send("abort the upload of", url, &S3Client::AbortMultipartUpload, request).status();
    return absl::IsAborted(status) || absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

 private:
  std::string Failure(std::string_view action, const std::string& url) const {
    return absl::StrCat("cannot ", action, " ", url, " at ", endpoint_, ": ");
  }

  absl::StatusOr<std::string> Confirmed(const std::string& url, const std::string& receipt) const {
    if (!receipt.empty()) return receipt;
    return absl::UnavailableError(absl::StrCat(Failure("write", url), "the reply does not confirm it"));
  }

  std::string Explain(const Aws::S3::S3Error& error, absl::StatusCode code) const {
    // The SDK wraps the message of an error whose name it does not know.
    std::string message =
        absl::StrReplaceAll(error.GetMessage(), {{"Unable to parse ExceptionName: ", ""}, {" Message: ", ": "}});
    const int http = static_cast<int>(error.GetResponseCode());
    if (http > 0) absl::StrAppend(&message, " (HTTP ", http, ")");
    if (code == absl::StatusCode::kPermissionDenied) return message + "; check this machine's AWS keys and region";
    const auto& headers = error.GetResponseHeaders();
    const auto home = headers.find("x-amz-bucket-region");
    const bool elsewhere = (http == 301 || http == 400) && home != headers.end() && home->second != region_;
    return elsewhere ? absl::StrCat(message, "; set AWS_REGION to ", home->second) : message;
  }

  template <typename Reply, typename Request>
  absl::StatusOr<Reply> Send(std::string_view action, const std::string& url,
                             Aws::Utils::Outcome<Reply, Aws::S3::S3Error> (S3Client::*call)(const Request&) const,
                             const Request& request) {
    constexpr bool kJoins = std::is_same_v<Request, s3::CompleteMultipartUploadRequest>;
    constexpr bool kHasBody = !std::is_same_v<Request, s3::HeadObjectRequest>;
    RETURN_IF_ERROR(configured_);
    auto outcome = std::invoke(call, kJoins ? *joining_client_ : *client_, request);
    if (outcome.IsSuccess()) {
      was_accepted_ = true;
      return outcome.GetResultWithOwnership();
    }
    const Aws::S3::S3Error& error = outcome.GetError();
    const absl::StatusCode code = CodeOfS3Error(error, kHasBody);
    // Keys that ran out while in use are probably about to be renewed.
    const bool renewal_is_due = was_accepted_ && HaveKeysExpired(error);
    return absl::Status(renewal_is_due ? absl::StatusCode::kUnavailable : code,
                        Failure(action, url) + Explain(error, code));
  }

  const Aws::SDKOptions options_;
  absl::Status configured_;
  std::string endpoint_;
  std::string region_;
  std::optional<S3Client> client_;
  std::optional<S3Client> joining_client_;
  std::atomic<bool> was_accepted_ = false;
};

}  // namespace

ObjectStore& S3() {
  // Never destroyed, since that would wait for calls which may never be answered.
  static auto* const store = new S3Store;
  return *store;
}

}  // namespace muster::storage
