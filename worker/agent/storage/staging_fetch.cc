// `muster-worker fetch`. client/local/mirrors.cc reads the local path from its output, and on failure the reason from
// its errors.
#include <csignal>
#include <cstdio>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "common/formats/remote.h"
#include "common/rpc/channel.h"
#include "spdlog/spdlog.h"
#include "worker/agent/storage/mirror_inputs.h"
#include "worker/agent/storage/staging.h"

namespace muster::agent {

namespace {

// Someone is waiting, but a long download is worth a minute more.
constexpr Seconds kFetchPatience{60};

constexpr const char* kFetchUsage =
    "Usage: muster-worker fetch [--as data|tokenizer|weights] [--for-check] s3://BUCKET/KEY\n"
    "Mirrors an input into `data` in $MUSTER_CACHE_DIR or ~/.cache/muster, and prints its local path.\n"
    "With --for-check, tensors and large data files get only their size and their start.\n";

struct FetchFlags {
  RemoteInput input = RemoteInput::kData;
  bool for_check = false;
  std::string url;
};

std::optional<FetchFlags> ParseFetchFlags(int argc, char** argv) {
  const std::map<std::string_view, RemoteInput> inputs = {
      {"data", RemoteInput::kData}, {"tokenizer", RemoteInput::kTokenizer}, {"weights", RemoteInput::kWeights}};
  FetchFlags flags;
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    if (word == "--for-check") {
      flags.for_check = true;
    } else if (word == "--as" && i + 1 < argc && inputs.contains(argv[i + 1])) {
      flags.input = inputs.at(argv[++i]);
    } else if (word.starts_with(kS3Scheme) && flags.url.empty()) {
      flags.url = word;
    } else {
      return std::nullopt;
    }
  }
  return flags.url.empty() ? std::nullopt : std::optional(flags);
}

absl::StatusOr<std::string> FetchInput(const FetchFlags& flags) {
  storage::ObjectStore& store = storage::S3();
  const std::string_view use = flags.for_check ? kCheckMirror : kWholeMirror;
  storage::MirrorProgress progress;
  storage::Mirror mirror(store, storage::MirrorFolder(DefaultDataCacheDir(), use, store.endpoint()), progress,
                         {.patience = flags.for_check ? Seconds::zero() : kFetchPatience});
  return storage::MirrorInput(mirror, flags.url, flags.input, flags.for_check);
}

}  // namespace

int FetchMain(int argc, char** argv) {
  const std::optional<FetchFlags> flags = ParseFetchFlags(argc, argv);
  if (!flags) {
    const bool asked = argc == 2 && std::string_view(argv[1]) == "--help";
    std::fputs(kFetchUsage, asked ? stdout : stderr);
    return asked ? 0 : 2;
  }
  std::signal(SIGPIPE, SIG_IGN);
  spdlog::set_level(spdlog::level::off);
  const absl::StatusOr<std::string> path = FetchInput(*flags);
  if (path.ok()) return std::printf("%s\n", path->c_str()) > 0 && std::fflush(stdout) == 0 ? 0 : 1;
  std::fprintf(stderr, "%s\n", std::string(path.status().message()).c_str());
  return absl::IsNotFound(path.status()) || absl::IsInvalidArgument(path.status()) ? 2 : 1;
}

}  // namespace muster::agent
