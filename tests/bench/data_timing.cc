// Times the data code for tokenizer.py, without a model. Prints one JSON object with each phase's cost.
//   data_timing tokenize JOB_JSON FOLDER   writes the tokens of data.train[0] into the empty folder
//   data_timing open JOB_JSON CACHE        opens data.train, preparing it if need be, and reads rows as a step does
#include <sys/resource.h>

#include <chrono>
#include <ctime>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "common/base/json.h"
#include "common/base/status.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/data/tokenize_files.h"

namespace muster {
namespace {

constexpr int64_t kRowsRead = 100'000;

int64_t MemoryBytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return 1024 * std::stoll(line.substr(field.size()));
  }
  return 0;
}

class PhaseClock {
 public:
  // Of the work since the last call.
  void End(const char* phase) {
    const auto wall = std::chrono::steady_clock::now();
    const std::clock_t cpu = std::clock();
    rusage helpers{};
    getrusage(RUSAGE_CHILDREN, &helpers);
    const auto seconds = [](const timeval& time) { return static_cast<double>(time.tv_sec) + 1e-6 * time.tv_usec; };
    phases[phase] = {{"helper_cpu_seconds", seconds(helpers.ru_utime) + seconds(helpers.ru_stime)},
                     {"seconds", std::chrono::duration<double>(wall - wall_).count()},
                     {"cpu_seconds", static_cast<double>(cpu - cpu_) / CLOCKS_PER_SEC},
                     {"peak_bytes", MemoryBytes("VmHWM:")},
                     {"private_bytes", MemoryBytes("RssAnon:")}};
    wall_ = std::chrono::steady_clock::now();
    cpu_ = std::clock();
  }

  nlohmann::json phases;

 private:
  std::chrono::steady_clock::time_point wall_ = std::chrono::steady_clock::now();
  std::clock_t cpu_ = std::clock();
};

absl::Status Tokenize(const v1::JobSpec& spec, const char* folder, PhaseClock& clock) {
  const v1::DataSpec& data = spec.data();
  ASSIGN_OR_RETURN(auto tokenizer, LoadTokenizer(data.tokenizer()));
  clock.End("load");
  ASSIGN_OR_RETURN(const auto files, MatchDataFiles(data.train(0)));
  RETURN_IF_ERROR(TokenizeFiles(files, spec, {}, tokenizer, folder, [](int64_t) { return absl::OkStatus(); }));
  clock.End("tokenize");
  return absl::OkStatus();
}

absl::Status OpenAndRead(const v1::JobSpec& spec, const char* cache, PhaseClock& clock) {
  ASSIGN_OR_RETURN(const auto dataset, OpenTrainData(spec, {.cache_dir = cache}));
  clock.End("open");
  int64_t targets = 0;
  for (int64_t cursor = 0; cursor < kRowsRead; ++cursor) {
    targets += dataset->MeasureRow(cursor).targets;
    dataset->ReadRow(cursor);
  }
  clock.End("read");
  clock.phases["read"].update({{"rows", kRowsRead}, {"targets", targets}});
  return absl::OkStatus();
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  muster::v1::JobSpec spec;
  absl::Status status = argc == 4 ? muster::FromJson(argv[2], &spec)
                                  : absl::InvalidArgumentError("usage: data_timing tokenize|open JOB_JSON FOLDER");
  muster::PhaseClock clock;
  if (status.ok()) {
    status = std::string_view(argv[1]) == "tokenize" ? muster::Tokenize(spec, argv[3], clock)
                                                     : muster::OpenAndRead(spec, argv[3], clock);
  }
  if (!status.ok()) {
    std::cerr << status << '\n';
    return 1;
  }
  std::cout << clock.phases << '\n';
  return 0;
}
