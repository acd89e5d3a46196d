#include "coordinator/http/cluster_reader.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <set>

#include "coordinator/service/status_cache.h"
#include "coordinator/store/store.h"

namespace muster::coordinator {

ClusterReader::ClusterReader(const HttpSources& sources) : sources_(sources), series_(sources.store.database()) {
  thread_ = std::jthread([this](const std::stop_token& stop) {
    constexpr std::chrono::seconds kPause(5);
    std::mutex mutex;
    std::condition_variable_any never;
    for (std::unique_lock lock(mutex); !stop.stop_requested();
         never.wait_for(lock, stop, kPause, [] { return false; })) {
      PrepareSeries(stop);
    }
  });
}

// A failure here costs only time: the request that needs the summaries tries again, and reports it.
void ClusterReader::PrepareSeries(const std::stop_token& stop) {
  constexpr size_t kEndedJobsToPrepare = 32;
  const auto list = sources_.status.Jobs({});
  if (!list.ok()) return;
  const auto& jobs = (*list)->message().jobs();
  std::set<std::string> ids;
  for (auto job = jobs.rbegin(); job != jobs.rend() && !stop.stop_requested(); ++job) {
    ids.insert(job->id());
    if (job->end_time() != 0 && ids.size() > kEndedJobsToPrepare) continue;
    const std::pair progress(job->generation(), job->step());
    if (prepared_[job->id()] != progress && series_.Prepare(job->id()).ok()) prepared_[job->id()] = progress;
  }
  series_.KeepOnly(ids);
  std::erase_if(prepared_, [&](const auto& entry) { return !ids.contains(entry.first); });
}

}  // namespace muster::coordinator
