#include "coordinator/service/rendezvous.h"

#include <utility>
#include <vector>

#include "coordinator/core/cluster.h"

namespace muster::coordinator {

Rendezvous::Room* Rendezvous::FindRoom(const v1::GenerationId& generation) {
  const auto room = rooms_.find(generation.job_id());
  return room != rooms_.end() && room->second.generation == generation.generation() ? &room->second : nullptr;
}

bool Rendezvous::Gather(Room& room, int64_t id, Wait& wait) {
  while (wait.response.values_size() < wait.request.keys_size()) {
    const std::string& key = wait.request.keys(wait.response.values_size());
    const auto value = room.values.find(key);
    if (value == room.values.end()) {
      room.waits_by_key[key].insert(id);
      return false;
    }
    wait.response.add_values(value->second);
  }
  return true;
}

void Rendezvous::Open(const std::string& job_id, int64_t generation) {
  std::vector<Wait> aborted;
  {
    const std::lock_guard lock(mutex_);
    const Room& room = rooms_[job_id];
    if (generation != 0 && room.generation == generation) return;
    for (const auto& [key, ids] : room.waits_by_key) {
      for (const int64_t id : ids) aborted.push_back(std::move(waits_.extract(id).mapped()));
    }
    rooms_.erase(job_id);
    if (generation != 0) rooms_[job_id].generation = generation;
  }
  for (const Wait& wait : aborted) wait.reply(GenerationIsOver(wait.request.generation()));
}

absl::Status Rendezvous::Set(const v1::SetKeyRequest& request) {
  std::vector<Wait> served;
  {
    const std::lock_guard lock(mutex_);
    Room* room = FindRoom(request.generation());
    if (room == nullptr) return GenerationIsOver(request.generation());
    room->values[request.key()] = request.value();
    const auto waiting = room->waits_by_key.extract(request.key());
    if (waiting.empty()) return absl::OkStatus();
    for (const int64_t id : waiting.mapped()) {
      if (Gather(*room, id, waits_.at(id))) served.push_back(std::move(waits_.extract(id).mapped()));
    }
  }
  for (Wait& wait : served) wait.reply(std::move(wait.response));
  return absl::OkStatus();
}

int64_t Rendezvous::Get(const v1::GetKeysRequest& request, Reply reply) {
  Wait wait{.request = request, .reply = std::move(reply)};
  std::unique_lock lock(mutex_);
  const int64_t id = ++last_wait_;
  Room* room = FindRoom(request.generation());
  if (room != nullptr && !Gather(*room, id, wait)) {
    waits_.emplace(id, std::move(wait));
    return id;
  }
  lock.unlock();
  if (room == nullptr) {
    wait.reply(GenerationIsOver(request.generation()));
  } else {
    wait.reply(std::move(wait.response));
  }
  return id;
}

void Rendezvous::Cancel(int64_t wait, const absl::Status& why) {
  std::unique_lock lock(mutex_);
  const auto entry = waits_.extract(wait);
  if (entry.empty()) return;
  const Wait& cancelled = entry.mapped();
  const std::string& key = cancelled.request.keys(cancelled.response.values_size());
  FindRoom(cancelled.request.generation())->waits_by_key[key].erase(wait);
  lock.unlock();
  cancelled.reply(why);
}

}  // namespace muster::coordinator
