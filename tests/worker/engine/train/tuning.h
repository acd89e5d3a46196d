// Turns an experiment into one of LoRA, frozen weights or DPO.
#pragma once

#include <memory>

#include "common/model/tuning.h"
#include "tests/worker/engine/train/fixtures.h"

namespace muster {

// On every linear map, with dropout and new tokens. No adapter starts at zero, so that all have gradients.
inline void UseLora(Experiment& experiment) {
  Architecture& model = experiment.config.model;
  for (const UnitSpec& run : ModelDescription(model).blocks) {
    for (const LayerSpec& layer : run.layers) {
      for (const TensorSpec& tensor : layer.tensors) model.tuning.targets.insert(tensor.pattern);
    }
  }
  model.tuning.rank = 3;
  model.tuning.scale = 1.5;
  model.tuning.dropout = 0.1;
  model.tuning.first_new_token = model.vocab - 17;
  experiment.start = [](Trainer& trainer) {
    FillInitialState(trainer, nullptr);
    std::map<std::string, at::Tensor> values;
    for (const Parameter& parameter : trainer.logical_parameters()) {
      const at::Tensor& value = values[parameter.slice.name] = at::empty(parameter.slice.shape);
      FillNormal(RandomKey(1, parameter.slice.name), 0, 0.1, {value.mutable_data_ptr<float>(), value.nbytes() / 4});
    }
    SetState(trainer, values);
  };
}

// Each row is two documents, with a few tokens of prompt and an answer.
inline SampleSource RandomPairs(const TrainConfig& config) {
  return RowsMadeBy([vocab = config.model.vocab](int64_t number) {
    Row row;
    for (const int64_t document : {2 * number, 2 * number + 1}) {
      for (int32_t i = 0; i < static_cast<int32_t>(3 + RandomBits(7, document) % 4); ++i) {
        row.tokens.push_back(static_cast<int32_t>(RandomBits(document, 2 * i) % vocab));
        row.labels.push_back(i < 2 ? -1 : static_cast<int32_t>(RandomBits(document, 2 * i + 1) % vocab));
        row.positions.push_back(i);
      }
    }
    return row;
  });
}

// Each rank scores the first steps' rows with the model that it starts as.
inline void UseDpo(Experiment& experiment) {
  const auto scores = std::make_shared<std::vector<PairScores>>();
  const SampleSource pairs = RandomPairs(experiment.config);
  experiment.config.loss = PreferenceLoss(0.5);
  experiment.rows = pairs;
  experiment.rows.reference = [scores](int64_t row) { return scores->at(row); };
  experiment.start = [=, start = experiment.start, steps = experiment.steps](Trainer& trainer) {
    start ? start(trainer) : FillInitialState(trainer, nullptr);
    scores->clear();
    for (int step = 0; step < steps; ++step) {
      std::ranges::copy(trainer.ScorePairs(pairs, std::ssize(*scores)), std::back_inserter(*scores));
    }
  };
}

}  // namespace muster
