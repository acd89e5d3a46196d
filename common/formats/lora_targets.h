// From a job's `lora` and `model.freeze` to the tensors that they name.
#pragma once

#include <set>
#include <string>

#include "common/formats/model_tensors.h"
#include "common/model/architecture.h"
#include "muster/v1/job.pb.h"

namespace muster {

// Whether the job's state leaves some of the model's weights out.
inline bool FreezesWeights(const v1::JobSpec& spec) { return spec.has_lora() || !spec.model().freeze().empty(); }

// The patterns of the matrices that a target of LoRA names, by the last parts of their names here or in transformers.
// PEFT's `all-linear` names them all.
std::set<std::string> MatricesNamedBy(const std::string& target, const v1::ModelSpec& model);

// The target that names this pattern and no other.
std::string TargetOf(const std::string& pattern);

// What an adapter's output is multiplied by.
double AdapterScale(double alpha, int64_t rank, bool rslora);

// The model of a resolved job, with what trains of it.
Architecture TunedArchitecture(const v1::JobSpec& spec);

bool HasAdapter(const Tuning& tuning, const ModelTensor& matrix);

}  // namespace muster
