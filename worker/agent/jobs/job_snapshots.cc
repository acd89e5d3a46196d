#include "worker/agent/jobs/job_snapshots.h"

#include <utility>

#include "common/base/status.h"
#include "worker/agent/storage/shard.h"

namespace muster::agent {

JobSnapshots::JobSnapshots(const HostedJob& job)
    : job_(job),
      node_(job.node()),
      platform_(node_.platform),
      buddy_(node_.tasks, node_.peers, node_.rows, job.timeout(), [&loop = node_.loop] { loop.Post([] {}); }) {
  node_.snapshots.ListJob(job.id(), job.timeout());
}

JobSnapshots::~JobSnapshots() { node_.snapshots.ForgetJob(job_.id()); }

void JobSnapshots::NoticeDirective(bool new_generation) {
  node_.snapshots.KeepFrom(job_.id(), job_.directive().keep_snapshots_from());
  if (new_generation) platform_ = node_.platform;
  if (new_generation || job_.aborted()) shards_.clear();
  for (auto& [rank, queue] : shards_) queue.Settle(job_.directive().settled_step());
}

void JobSnapshots::FollowBuddy() {
  if (!job_.slot_use().recovering) buddy_.SetBuddy(job_.directive().buddy_address());
}

void JobSnapshots::NoteSecured(const v1::SavePoint& point) {
  node_.snapshots.KeepFrom(job_.id(), point);
  buddy_.SetSecured(point);
}

absl::Status JobSnapshots::Keep(const v1::Snapshot& description, std::shared_ptr<SharedBuffer> buffer,
                                bool checkpoint) {
  const v1::JobDirective& directive = job_.directive();
  RETURN_IF_ERROR(storage::CheckSnapshot(description));
  if (description.job_id() != job_.id() || description.bytes() > buffer->bytes()) {
    return absl::InvalidArgumentError("it is of another job, or larger than its buffer");
  }
  // A step that is stopped at may come twice, the second time as a checkpoint. The first copy then serves.
  SnapshotPtr snapshot = node_.snapshots.Find(job_.id(), description.point(), description.rank());
  if (snapshot == nullptr) {
    snapshot = std::make_shared<const StoredSnapshot>(description, std::move(buffer));
    node_.snapshots.Add(snapshot);
    buddy_.Offer(snapshot);
    buddy_.SetBuddy(directive.buddy_address());
  }
  if (checkpoint && description.point().generation() == job_.generation() && !job_.aborted()) {
    const auto on_change = [&link = node_.link, &loop = node_.loop] {
      link.ReportWithin(Seconds(0));
      loop.Post([] {});
    };
    const v1::Manifest writer = storage::DescribeWriter(directive.spec(), platform_);
    ShardQueue& queue =
        shards_.try_emplace(description.rank(), node_.tasks, node_.files, writer, directive.owner(), on_change)
            .first->second;
    queue.Add(snapshot);
    queue.Settle(directive.settled_step());
  }
  node_.link.ReportWithin(Seconds(0));
  return absl::OkStatus();
}

const ShardQueue* JobSnapshots::ShardsOf(int rank) const {
  const auto found = shards_.find(rank);
  return found == shards_.end() ? nullptr : &found->second;
}

void JobSnapshots::AddTo(v1::NodeReport& report) const {
  for (const auto& [rank, queue] : shards_) {
    for (v1::ShardReport& shard : queue.Reports()) *report.add_shards() = std::move(shard);
  }
}

}  // namespace muster::agent
