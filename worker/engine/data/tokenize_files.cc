#include "worker/engine/data/tokenize_files.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <vector>

#include "common/base/status.h"
#include "worker/engine/data/chunk_reader.h"
#include "worker/engine/data/chunk_tokens.h"
#include "worker/engine/data/token_store.h"

namespace muster {
namespace {

constexpr auto kProgressInterval = std::chrono::milliseconds(100);
constexpr size_t kWaitingChunksPerThread = 4;

int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// A rank is pinned to its own cores, and its threads would stay on them. If the move fails they still get done.
void MoveToCores(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (const int cpu : cpus) CPU_SET(cpu, &cores);
  sched_setaffinity(0, sizeof(cores), &cores);
}

// Each thread takes the next chunk and tokenises it. Whichever finishes the oldest writes those that waited for it.
class ChunkPipeline {
 public:
  ChunkPipeline(std::span<const DataFile> files, const v1::JobSpec& spec, const Tokenizer& tokenizer,
                int64_t chunk_bytes, size_t most_waiting, TokenStoreWriter& writer)
      : files_(files),
        spec_(spec),
        tokenizer_(tokenizer),
        most_waiting_(most_waiting),
        reader_(files, tokenizer, chunk_bytes, spec.data(), stop_.get_token()),
        writer_(writer) {}

  void Work() {
    ChunkTokenizer tokenizer(spec_, tokenizer_, stop_.get_token());
    while (true) {
      int64_t turn = 0;
      std::optional<Chunk> chunk;
      absl::StatusOr<ChunkTokens> tokens = TokenizeNext(tokenizer, turn, chunk);
      if (tokens.ok() && !chunk) return;
      const bool failed = !tokens.ok();

      std::unique_lock lock(write_mutex_);
      waiting_[turn] = {std::move(tokens), chunk && chunk->ends_file, chunk ? chunk->bytes_read : 0};
      WriteInTurn();
      // A helper that reads a file dies with the thread that started it, so none leaves while others may need one.
      turn_changed_.wait(lock, [&] { return (!failed && waiting_.size() < most_waiting_) || !status_.ok(); });
      if (!status_.ok()) return;
    }
  }

  void Stop(const absl::Status& reason) {
    const std::lock_guard lock(write_mutex_);
    status_.Update(reason);
    stop_.request_stop();
    turn_changed_.notify_all();
  }

  absl::Status status() {
    const std::lock_guard lock(write_mutex_);
    return status_;
  }

  int64_t bytes_done() const { return bytes_done_; }

 private:
  struct Finished {
    absl::StatusOr<ChunkTokens> tokens;
    bool ends_file = false;
    int64_t bytes_read = 0;
  };

  // With write_mutex_ held.
  void WriteInTurn() {
    while (status_.ok() && waiting_.contains(turn_)) {
      Finished next = std::move(waiting_.extract(turn_++).mapped());
      status_ = next.tokens.status();
      if (status_.ok()) status_ = writer_.Append(std::move(next.tokens).value(), next.ends_file);
      if (status_.ok()) bytes_done_ = next.bytes_read;
      if (!status_.ok()) stop_.request_stop();
      turn_changed_.notify_all();
    }
  }

  // Leaves `chunk` absent when nothing is left to read.
  absl::StatusOr<ChunkTokens> TokenizeNext(ChunkTokenizer& tokenizer, int64_t& turn, std::optional<Chunk>& chunk) {
    try {
      {
        const std::lock_guard lock(read_mutex_);
        if (!std::exchange(may_read_, false)) return ChunkTokens();
        turn = chunks_taken_++;
        ASSIGN_OR_RETURN(chunk, reader_.Next());
        if (!chunk) return ChunkTokens();
        may_read_ = true;
      }
      return tokenizer.Tokenize(*chunk, files_[chunk->file]);
    } catch (const std::exception& error) {
      const std::string where = chunk ? " " + files_[chunk->file].path.string() : "";
      return absl::InternalError(absl::StrCat("cannot tokenise", where, ": ", error.what()));
    }
  }

  std::span<const DataFile> files_;
  const v1::JobSpec& spec_;
  const Tokenizer& tokenizer_;
  size_t most_waiting_;
  std::atomic<int64_t> bytes_done_ = 0;
  // Ends the waits for helpers, once `status_` is an error.
  std::stop_source stop_;

  std::mutex read_mutex_;
  ChunkReader reader_;
  bool may_read_ = true;
  int64_t chunks_taken_ = 0;

  std::mutex write_mutex_;
  std::condition_variable turn_changed_;
  TokenStoreWriter& writer_;
  int64_t turn_ = 0;
  std::map<int64_t, Finished> waiting_;
  absl::Status status_;
};

}  // namespace

absl::Status TokenizeFiles(std::span<const DataFile> files, const v1::JobSpec& spec, const PrepareOptions& options,
                           std::unique_ptr<Tokenizer>& tokenizer, const std::filesystem::path& folder,
                           absl::FunctionRef<absl::Status(int64_t)> on_progress) {
  const v1::DataSpec& data = spec.data();
  // Loading and syncing can take seconds too, so all work is done aside while this thread reports.
  const auto run_aside = [&](int threads, const auto& work, const auto& report) {
    std::vector<std::future<void>> running;
    for (int i = 0; i < threads; ++i) {
      running.push_back(std::async(std::launch::async, [&] {
        MoveToCores(options.cpus);
        work();
      }));
    }
    for (std::future<void>& thread : running) {
      while (thread.wait_for(kProgressInterval) != std::future_status::ready) report();
      thread.get();
    }
  };

  absl::Status outcome = on_progress(0);
  RETURN_IF_ERROR(outcome);
  if (!tokenizer) {
    absl::StatusOr<std::unique_ptr<Tokenizer>> loaded;
    run_aside(1, [&] { loaded = LoadTokenizer(data); }, [&] { outcome.Update(on_progress(0)); });
    RETURN_IF_ERROR(outcome);
    ASSIGN_OR_RETURN(tokenizer, std::move(loaded));
  }

  TokenStoreWriter writer;
  RETURN_IF_ERROR(
      writer.Create(folder, std::max<int64_t>(tokenizer->size(), int64_t{std::max(data.eod_id(), data.bos_id())} + 1)));
  const int threads = options.cpus.empty() ? UsableCores() : static_cast<int>(options.cpus.size());
  ChunkPipeline pipeline(files, spec, *tokenizer, options.chunk_bytes, threads * kWaitingChunksPerThread, writer);
  const auto report = [&] {
    if (const absl::Status status = on_progress(pipeline.bytes_done()); !status.ok()) pipeline.Stop(status);
  };
  run_aside(threads, [&] { pipeline.Work(); }, report);
  RETURN_IF_ERROR(pipeline.status());
  run_aside(1, [&] { outcome = writer.Finish(); }, report);
  // The work is done and worth keeping, even if the caller has just given up.
  return outcome;
}

}  // namespace muster
