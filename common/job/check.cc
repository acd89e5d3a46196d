#include "common/job/check.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/field_value.h"
#include "common/base/json.h"
#include "common/base/text_file.h"
#include "common/formats/plain_specs.h"
#include "common/job/check_launch.h"
#include "common/job/check_recipe.h"
#include "common/job/keys/check_values.h"
#include "common/job/keys/keys.h"
#include "common/job/rank_place.h"
#include "common/job/resolve_model.h"
#include "common/job/resolve_tuning.h"

namespace muster {
namespace {

using absl::StrCat;
using absl::StrFormat;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr size_t kMaxJobNameBytes = 255;
// As a message. There is room for a pin for each of the most ranks.
constexpr size_t kMaxJobBytes = 8 << 20;

// The few values from 1 to `limit` that fit and lie nearest to `near`, as "2, 3 or 6".
std::string ValuesThatFit(int64_t near, int64_t limit, const std::function<bool(int64_t)>& fits) {
  constexpr size_t kShown = 4;
  std::vector<int64_t> values;
  near = std::min(near, limit);
  for (int64_t distance = 0; distance <= limit && values.size() < kShown; ++distance) {
    if (near - distance >= 1 && fits(near - distance)) values.insert(values.begin(), near - distance);
    if (distance > 0 && near + distance <= limit && fits(near + distance)) values.push_back(near + distance);
  }
  if (values.size() < 2) return absl::StrJoin(values, "");
  return StrCat(absl::StrJoin(values.begin(), values.end() - 1, ", "), " or ", values.back());
}

std::string DivisorsNear(int64_t near, int64_t whole) {
  return ValuesThatFit(near, whole, [&](int64_t value) { return whole % value == 0; });
}

std::string MultiplesNear(int64_t near, int64_t unit) {
  const int64_t lower = near / unit * unit;
  return lower == 0 ? StrCat(unit) : StrCat(lower, " or ", lower + unit);
}

// The rules that tie keys together. Each is tried only if its keys were sound when the checker was made, so a rule
// never divides by a bad value, and one mistake makes one message.
class JobRules {
 public:
  JobRules(const v1::JobSpec& spec, Diagnostics* diagnostics)
      : spec_(spec), model_(spec.model()), layout_(spec.parallel()), before_(*diagnostics), diagnostics_(diagnostics) {}

  void CheckAll() {
    CheckIdentity();
    if (RunsCommand(spec_)) return;
    CheckAuto();
    CheckLength();
    CheckData();
    CheckKeepBest();
    CheckArithmetic();
    CheckRecipe(spec_, before_, diagnostics_);
    CheckTensorAxis();
    CheckDataAxis();
    CheckLogicalRanks();
    CheckPipelineAxis();
  }

 private:
  bool Sound(std::initializer_list<std::string_view> keys) const {
    return std::ranges::none_of(keys, [&](std::string_view key) { return before_.Doubts(key); });
  }

  // Reports it under `part_key` if that does not divide the other.
  void MustDivide(std::string_view part_key, int part, std::string_view whole_key, int whole) {
    if (!Sound({part_key, whole_key}) || whole == 0 || whole % part == 0) return;
    diagnostics_->Add(part_key, StrFormat("%d does not divide %s (%d); use %s, or make %s %s", part, whole_key, whole,
                                          DivisorsNear(part, whole), whole_key, MultiplesNear(whole, part)));
  }

  void CheckIdentity() {
    if (Sound({"name"}) && (spec_.name().empty() || spec_.name().size() > kMaxJobNameBytes)) {
      diagnostics_->Add("name", StrFormat("has %d bytes; give 1 to %d", spec_.name().size(), kMaxJobNameBytes));
    }
    if (spec_.has_fork_from() && spec_.fork_from().starts_with(spec_.output_dir() + "/checkpoints/")) {
      diagnostics_->Add("output_dir",
                        StrCat(spec_.output_dir(), " holds the run that this one forks from; choose another"));
    }
    if (!spec_.has_output_dir()) diagnostics_->Add("output_dir", "is missing; give the folder for checkpoints");
  }

  void CheckAuto() {
    if (!layout_.auto_()) return;
    for (const FieldDescriptor* field : FieldsOf(*v1::ParallelSpec::descriptor())) {
      if (field->name() == "auto" || field->name() == "min_data" || CountValues(layout_, *field) == 0) continue;
      // A resolved job has its defaults written out.
      if (field->has_default_value() && GetValue(layout_, *field) == GetValue(v1::ParallelSpec(), *field)) continue;
      diagnostics_->Add(SubKey("parallel", field->name()), "is chosen by parallel.auto; remove one of the two");
    }
  }

  void CheckLength() {
    const v1::TrainSpec& train = spec_.train();
    if (!Sound({"train.steps", "train.epochs", "train.tokens"})) return;
    if (train.has_steps() && train.has_epochs()) {
      diagnostics_->Add("train.epochs", "train.steps is given too; keep one of them");
    } else if (train.has_tokens() && (train.has_steps() || train.has_epochs())) {
      diagnostics_->Add("train.tokens",
                        StrCat("train.", train.has_steps() ? "steps" : "epochs", " is given too; keep one of them"));
    } else if (!train.has_steps() && !train.has_epochs() && !train.has_tokens()) {
      diagnostics_->Add("train.steps",
                        "is missing; give the length of training as train.steps, train.epochs or train.tokens");
    } else if (train.has_epochs() && !spec_.data().weights().empty()) {
      diagnostics_->Add("train.epochs", "a blend by data.weights has no epochs; give train.steps");
    } else if (spec_.has_profile() && train.has_steps() && spec_.profile().first_step() > train.steps()) {
      diagnostics_->Add("profile.first_step", StrFormat("%d is after the last step (%d); lower it",
                                                        spec_.profile().first_step(), train.steps()));
    }
  }

  void CheckData() {
    const v1::DataSpec& data = spec_.data();
    if (Sound({"data.train"}) && data.train().empty()) {
      diagnostics_->Add("data.train", "is missing; list the files to train on");
    } else if (Sound({"data.train", "data.weights"}) && !data.weights().empty() &&
               data.weights_size() != data.train_size()) {
      diagnostics_->Add("data.weights", StrFormat("has %d entries and data.train has %d; give one weight for each",
                                                  data.weights_size(), data.train_size()));
    }
    if (data.has_eval_fraction() && !data.eval().empty()) {
      diagnostics_->Add("data.eval_fraction", "and data.eval both say what to evaluate on; remove one");
    }
    for (int i = 0; i < data.skip_size() && Sound({"data.skip"}); ++i) {
      const v1::SampleRange& range = data.skip(i);
      const std::string key = ItemKey("data.skip", i);
      if (!range.has_first() || !range.has_last()) {
        diagnostics_->Add(key, "needs both ends, as in {first: 100, last: 199}");
      } else if (range.first() > range.last()) {
        diagnostics_->Add(key, StrFormat("first (%d) is after last (%d); swap them", range.first(), range.last()));
      } else if (i > 0 && range.first() <= data.skip(i - 1).last()) {
        diagnostics_->Add(key, StrFormat("starts at %d, and the range before ends at %d; list ranges in order, without "
                                         "overlaps",
                                         range.first(), data.skip(i - 1).last()));
      }
    }
    const bool has_table = model_.positions() == v1::POSITIONS_LEARNED || model_.top_query();
    if (Sound({"data.seq_len", "model.max_positions", "model.positions", "model.top_query"}) && has_table &&
        model_.has_max_positions() && data.seq_len() > model_.max_positions()) {
      diagnostics_->Add("data.seq_len",
                        StrFormat("%d is more than the %d rows of the model's position table; lower it, or "
                                  "raise model.max_positions",
                                  data.seq_len(), model_.max_positions()));
    }
  }

  void CheckKeepBest() {
    const int best = spec_.checkpoint().keep_best();
    if (!Sound({"checkpoint.keep_best", "data.eval", "data.eval_fraction"}) || best == 0) return;
    if (!spec_.data().eval().empty() || spec_.data().has_eval_fraction()) return;
    diagnostics_->Add("checkpoint.keep_best",
                      StrFormat("%d needs an evaluation loss; set data.eval or data.eval_fraction, or use 0", best));
  }

  void CheckArithmetic() {
    const v1::OptimizerSpec& optimizer = spec_.optimizer();
    const v1::TrainSpec& train = spec_.train();
    if (optimizer.has_warmup_steps() && optimizer.has_warmup_ratio()) {
      diagnostics_->Add("optimizer.warmup_ratio", "optimizer.warmup_steps is given too; keep one of them");
    }
    if (Sound({"optimizer.lr", "optimizer.min_lr"}) && optimizer.lr() > 0 && optimizer.min_lr() > optimizer.lr()) {
      diagnostics_->Add("optimizer.min_lr",
                        StrFormat("%g is above optimizer.lr (%g); lower it", optimizer.min_lr(), optimizer.lr()));
    }
    if (Sound({"optimizer.power", "optimizer.decay"}) && optimizer.power() != 1 &&
        optimizer.decay() != v1::DECAY_POLYNOMIAL) {
      diagnostics_->Add("optimizer.power",
                        StrFormat("%g means nothing to a %s decay; remove it, or use decay: polynomial",
                                  optimizer.power(), EnumName(optimizer.decay())));
    }
    if (Sound({"train.precision", "train.softmax_precision"}) && train.softmax_precision() != v1::PRECISION_FP32 &&
        train.softmax_precision() != train.precision()) {
      diagnostics_->Add("train.softmax_precision",
                        StrFormat("%s is neither fp32 nor train.precision (%s); use one of those",
                                  EnumName(train.softmax_precision()), EnumName(train.precision())));
    }
    MustDivide("parallel.micro_batch_pieces", layout_.micro_batch_pieces(), "train.micro_batch", train.micro_batch());
  }

  void CheckTensorAxis() {
    if (!Sound({"parallel.tensor"})) return;
    struct Split {
      std::string_view key;
      int size;
      bool may_be_copied = false;
    };
    std::vector<Split> splits = {{"model.heads", model_.heads()},
                                 {"model.kv_heads", model_.kv_heads(), true},
                                 {"model.ffn", model_.ffn()},
                                 {"model.moe.ffn", model_.moe().ffn()},
                                 {"data.seq_len", layout_.sequence() ? spec_.data().seq_len() : 0}};
    std::erase_if(splits, [&](const Split& split) { return !Sound({split.key}) || split.size == 0; });
    const auto fits = [](const Split& split, int64_t tensor) {
      return split.size % tensor == 0 || (split.may_be_copied && tensor % split.size == 0);
    };
    const int tensor = layout_.tensor();
    std::vector<std::string> misfits;
    for (const Split& split : splits) {
      if (!fits(split, tensor)) misfits.push_back(StrFormat("%s (%d)", split.key, split.size));
    }
    if (!misfits.empty()) {
      const std::string degrees = ValuesThatFit(tensor, std::max(tensor, model_.heads()), [&](int64_t degree) {
        return std::ranges::all_of(splits, [&](const Split& split) { return fits(split, degree); });
      });
      diagnostics_->Add("parallel.tensor", StrFormat("%d does not divide %s; use %s, or make %s a multiple of %d",
                                                     tensor, absl::StrJoin(misfits, " or "), degrees,
                                                     misfits.size() == 1 ? "that" : "each", tensor));
    }
    if (Sound({"model.vocab"}) && model_.has_vocab() && model_.vocab() < tensor) {
      diagnostics_->Add("parallel.tensor",
                        StrFormat("%d is more than model.vocab (%d); lower it", tensor, model_.vocab()));
    }
  }

  void CheckDataAxis() {
    if (Sound({"parallel.expert", "model.moe", "model.family", "model.from", "model.preset"}) && layout_.expert() > 1 &&
        !model_.has_moe()) {
      diagnostics_->Add("parallel.expert",
                        StrFormat("%d needs a model with experts; use 1, or add model.moe", layout_.expert()));
    } else {
      if (Sound({"parallel.data", "parallel.context"})) {
        MustDivide("parallel.expert", layout_.expert(), layout_.context() > 1 ? "data * context" : "parallel.data",
                   layout_.data() * layout_.context());
      }
      MustDivide("parallel.expert", layout_.expert(), "model.moe.experts", model_.moe().experts());
    }
    if (layout_.has_zero_group() && Sound({"parallel.zero"}) && layout_.zero() == 0) {
      diagnostics_->Add("parallel.zero_group", "means nothing at parallel.zero 0; remove it, or set zero to 1, 2 or 3");
    } else if (layout_.has_zero_group() && layout_.has_logical_data()) {
      MustDivide("parallel.zero_group", layout_.zero_group(), "parallel.logical_data", layout_.logical_data());
    } else if (layout_.has_zero_group()) {
      MustDivide("parallel.zero_group", layout_.zero_group(), "parallel.data", layout_.data());
    }
    if (Sound({"parallel.keep_gathered", "parallel.zero"}) && layout_.keep_gathered() > 0 && layout_.zero() != 3) {
      diagnostics_->Add("parallel.keep_gathered",
                        StrFormat("means nothing at parallel.zero %d; remove it, or set zero to 3", layout_.zero()));
    }
    if (Sound({"parallel.min_data", "parallel.data"}) && !layout_.auto_() && layout_.min_data() > layout_.data()) {
      diagnostics_->Add("parallel.min_data",
                        StrFormat("%d is more than parallel.data (%d); lower it", layout_.min_data(), layout_.data()));
    }
    if (!Sound({"parallel.data", "parallel.tensor", "parallel.pipeline", "parallel.context"})) return;
    const int64_t ranks = layout_.data() * RanksPerDataRank(layout_);
    if (ranks > kMaxWorldSize) {
      diagnostics_->Add("parallel.data", StrFormat("data * context * tensor * pipeline is %d ranks; use at most %d",
                                                   ranks, kMaxWorldSize));
    }
  }

  void CheckLogicalRanks() {
    const int logical = layout_.logical_data();
    if (!Sound({"parallel.logical_data", "parallel.data", "parallel.expert"}) || !layout_.has_logical_data()) return;
    if (logical < layout_.data()) {
      diagnostics_->Add("parallel.logical_data", StrFormat("%d is less than parallel.data (%d); raise it, or remove it",
                                                           logical, layout_.data()));
    } else if (logical > layout_.data() && layout_.expert() > 1) {
      diagnostics_->Add("parallel.logical_data", StrFormat("%d needs parallel.expert 1, not %d; remove one of the two",
                                                           logical, layout_.expert()));
    }
  }

  void CheckPipelineAxis() {
    if (!Sound({"parallel.schedule", "parallel.virtual_stages"})) return;
    if (layout_.virtual_stages() > 1 && layout_.schedule() != v1::SCHEDULE_INTERLEAVED) {
      diagnostics_->Add("parallel.virtual_stages", StrFormat("%d needs schedule: interleaved, not %s",
                                                             layout_.virtual_stages(), EnumName(layout_.schedule())));
      return;
    }
    if (!Sound({"parallel.pipeline", "parallel.stage_layers", "model.layers"}) || !model_.has_layers()) return;
    const int stages = layout_.pipeline() * VirtualStages(layout_);
    const std::string stages_text = stages == layout_.pipeline()
                                        ? StrCat(stages, stages == 1 ? " stage" : " stages")
                                        : StrFormat("%d stages (%d ranks of %d virtual stages)", stages,
                                                    layout_.pipeline(), VirtualStages(layout_));
    const auto& by_hand = layout_.stage_layers();
    const int64_t sum = std::accumulate(by_hand.begin(), by_hand.end(), int64_t{0});
    if (by_hand.empty() && model_.layers() < stages) {
      diagnostics_->Add("parallel.pipeline",
                        StrFormat("%s are more than model.layers (%d); use fewer, or place the layers "
                                  "with parallel.stage_layers",
                                  stages_text, model_.layers()));
    } else if (!by_hand.empty() && (by_hand.size() != stages || sum != model_.layers())) {
      diagnostics_->Add("parallel.stage_layers",
                        StrFormat("has %d entries that sum to %d; with %s it needs %d that sum to model.layers (%d)",
                                  by_hand.size(), sum, stages_text, stages, model_.layers()));
    }
  }

  const v1::JobSpec& spec_;
  const v1::ModelSpec& model_;
  const v1::ParallelSpec& layout_;
  const Diagnostics before_;
  Diagnostics* diagnostics_;
};

// Compares the model's sizes if all are there. One that is missing is a fault unless another fault explains it.
void CheckModelSizes(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  Diagnostics out_of_range;
  CheckFieldValues(model, &out_of_range);
  const bool explained = diagnostics->Doubts("model");
  bool comparable = out_of_range.empty();
  for (const std::string_view name : {"layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab"}) {
    if (CountValues(model, *v1::ModelSpec::descriptor()->FindFieldByName(name)) > 0) continue;
    comparable = false;
    if (!explained)
      diagnostics->Add(SubKey("model", name), "is missing; submit the job as `muster check --json` resolves it");
  }
  if (diagnostics->Doubts("model.hidden") || diagnostics->Doubts("model.heads")) diagnostics->Mute("model.head_dim");
  if (diagnostics->Doubts("model.moe")) diagnostics->Mute("model.moe");
  if (comparable) CheckModel(model, diagnostics);
}

}  // namespace

absl::Status RefuseJob(std::vector<std::string> lines) {
  constexpr size_t kMaxLines = 50;
  constexpr size_t kLongestLine = 4000;
  if (lines.size() > kMaxLines) {
    lines.resize(kMaxLines);
    lines.emplace_back("and more faults, which are left out");
  }
  for (std::string& line : lines) {
    if (line.size() <= kLongestLine) continue;
    // The key comes first and the fix last.
    size_t resume = line.size() - kLongestLine / 2;
    while (resume < line.size() && ContinuesCharacter(line[resume])) ++resume;
    line = StrCat(line.substr(0, ValidUtf8Length(line.substr(0, kLongestLine / 2))), "...", line.substr(resume));
  }
  return absl::InvalidArgumentError(absl::StrJoin(lines, "\n"));
}

void CheckJob(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  if (const size_t bytes = spec.ByteSizeLong(); bytes > kMaxJobBytes) {
    return diagnostics->Add("the job",
                            StrFormat("takes %d bytes, and the limit is %d; shorten its lists", bytes, kMaxJobBytes));
  }
  CheckFieldValues(spec, diagnostics);
  if (!RunsCommand(spec)) CheckModelSizes(spec.model(), diagnostics);
  JobRules(spec, diagnostics).CheckAll();
  if (!RunsCommand(spec)) CheckTuning(spec, diagnostics);
  CheckLaunch(spec, diagnostics);
}

absl::Status CheckJob(const v1::JobSpec& spec) {
  Diagnostics diagnostics;
  CheckJob(spec, &diagnostics);
  if (spec.parallel().auto_()) diagnostics.Add("parallel.auto", "is carried out by `muster submit`; give a layout");
  if (diagnostics.empty()) return absl::OkStatus();
  std::vector<std::string> lines;
  for (const Diagnostics::Fault& fault : diagnostics.list()) lines.push_back(StrCat(fault.key, ": ", fault.message));
  return RefuseJob(std::move(lines));
}

v1::Precision PrecisionOn(const v1::JobSpec& spec, bool gpu) {
  if (spec.train().precision() != v1::PRECISION_AUTO) return spec.train().precision();
  return gpu ? v1::PRECISION_BF16 : v1::PRECISION_FP32;
}

void SettlePrecision(v1::JobSpec* spec, v1::Precision precision) {
  if (RunsCommand(*spec) || spec->train().precision() != v1::PRECISION_AUTO) return;
  v1::TrainSpec* train = spec->mutable_train();
  train->set_precision(precision);
  if (precision == v1::PRECISION_FP16) WriteDeclaredDefaults(train->mutable_loss_scale());
}

v1::ParallelSpec WithDataDegree(const v1::ParallelSpec& layout, int data) {
  v1::ParallelSpec resized = layout;
  resized.set_data(data);
  resized.clear_logical_data();
  // A divisor of the old degree still divides the number of experts.
  resized.set_expert(std::gcd(layout.expert(), data * layout.context()));
  if (layout.has_zero_group()) {
    int group = std::min(layout.zero_group(), data);
    while (group > 1 && data % group != 0) --group;
    resized.set_zero_group(group);
  }
  if (layout.has_min_data()) resized.set_min_data(std::min(layout.min_data(), data));
  return resized;
}

v1::ParallelSpec Shrunk(const v1::ParallelSpec& layout, int data) {
  if (layout.expert() > 1) return WithDataDegree(layout, data);
  v1::ParallelSpec shrunk = layout;
  shrunk.set_data(data);
  if (!layout.has_logical_data()) shrunk.set_logical_data(layout.data());
  return shrunk;
}

int LeastData(const v1::JobSpec& spec, const v1::ParallelSpec& layout) {
  const bool shrinks = layout.has_min_data() && (layout.expert() == 1 || !spec.train().deterministic());
  return shrinks ? layout.min_data() : layout.data();
}

v1::ParallelSpec SingleRankLayout() {
  v1::ParallelSpec layout;
  WriteDeclaredDefaults(&layout);
  return layout;
}

}  // namespace muster
