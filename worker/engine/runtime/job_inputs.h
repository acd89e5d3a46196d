// A rank's data, held to the pin of its run, which all ranks of a generation agree on.
//
// The pin comes from any rank whose worker has it. Only if none has does rank 0 read it from output_dir, or make it.
#pragma once

#include <cstdint>
#include <functional>
#include <stop_token>

#include "worker/engine/data/input_pin.h"
#include "worker/engine/runtime/generation.h"
#include "worker/engine/runtime/job_assets.h"
#include "worker/engine/runtime/restore.h"
#include "worker/engine/runtime/step_loop.h"
#include "worker/engine/runtime/worker_link.h"

namespace muster {

// It outlives generations, as do the files that it has opened. All ranks call Open and Confirm, in that order.
class JobInputs {
 public:
  explicit JobInputs(WorkerLink& link) : link_(link), assets_(link) {}

  // Throws FatalError if data.train is not what the run began with. A fault in data.eval only leaves that out.
  JobRows Open(Generation& generation, Group& world);
  // Throws FatalError unless the restored state came from these inputs. A new pin is in output_dir when it returns,
  // and so are the run's assets.
  void Confirm(Generation& generation, Trainer& trainer, Restored& restored);
  // After Confirm, under DPO: gives `rows` the reference's scores for all steps after `state`. If some are not pinned
  // yet, it has `load_first_weights` put those in the trainer, scores with them, and returns true.
  bool AddReference(Generation& generation, Trainer& trainer, const v1::TrainerState& state, JobRows& rows,
                    const std::function<void()>& load_first_weights);
  // At the end of a generation.
  void StopHashing() { hashing_.request_stop(); }

  // What train.epochs comes to. Absent until the data has been opened.
  std::optional<int64_t> samples() const { return samples_; }

 private:
  void AgreeOnPin(Generation& generation, Group& world);
  void ReadPin(Generation& generation);
  void PinAnew(Generation& generation, Group& world);
  absl::Status OpenOnce(Generation& generation, DataUse use);
  bool OpenEval(Generation& generation, Group& world);
  void ConfirmFirstState(const v1::JobSpec& spec, Trainer& trainer, const v1::TrainerState& scalars);

  WorkerLink& link_;
  JobAssets assets_;
  v1::InputPin pin_;
  // `pin_` was made in this generation.
  bool pin_is_new_ = false;
  // Only rank 0 knows: this job continues no earlier one's run.
  bool run_is_new_ = false;
  OpenedData train_;
  OpenedData eval_;
  std::unique_ptr<JobData> held_out_;
  std::optional<int64_t> samples_;
  // The data.skip that `train_` was opened with. A rollback adds to it.
  std::string skips_;
  std::stop_source hashing_;
};

}  // namespace muster
