// Keeps a job to the tokenizer and the templates that its run began with, whatever becomes of their files.
//
// While the job's own paths hold them, those serve. That spares a recovery a look into output_dir, and keeps the tokens
// that are cached under those paths.
#pragma once

#include <string>

#include "common/formats/run_assets.h"
#include "worker/engine/runtime/generation.h"
#include "worker/engine/runtime/worker_link.h"

namespace muster {

// Each call throws if the storage fails.
class JobAssets {
 public:
  explicit JobAssets(WorkerLink& link) : link_(link) {}

  // The digest of the copy in output_dir. Empty if there is none.
  static std::string FindSaved(Generation& generation);
  // The generation's job, with paths that hold the assets of this digest. An empty one leaves them as they are.
  v1::JobSpec SpecWith(Generation& generation, const std::string& digest);

  // For a new pin, on one rank: returns the digest of the run's assets, which are the job's own if `saved` is empty.
  std::string Settle(Generation& generation, const std::string& saved, bool has_conversations);
  // Copies them to output_dir, if Settle took the job's own.
  void Save(Generation& generation);

 private:
  WorkerLink& link_;
  Assets unsaved_;
  // The copy in the node's cache, once one has been needed.
  std::string cached_;
};

}  // namespace muster
