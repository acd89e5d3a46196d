#include "common/job/continuation.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/field_value.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/formats/families.h"
#include "common/job/check_launch.h"
#include "common/job/keys/keys.h"
#include "common/job/resolve_data.h"
#include "google/protobuf/util/message_differencer.h"

namespace muster {
namespace {

using absl::StrCat;
using absl::StrFormat;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::string FormatWholeField(const Message& message, const FieldDescriptor& field) {
  if (field.message_type() != nullptr) return CountValues(message, field) > 0 ? "given" : "absent";
  if (!field.is_repeated()) return FormatValue(field, GetValue(message, field));
  std::vector<std::string> values;
  for (int i = 0; i < CountValues(message, field); ++i)
    values.push_back(FormatValue(field, GetValue(message, field, i)));
  return StrCat("[", absl::StrJoin(values, ", "), "]");
}

// An unset key counts as its default.
void ListChanges(const Message& earlier, const Message& next, const std::string& section,
                 std::vector<std::string>* changes) {
  for (const FieldDescriptor* field : FieldsOf(*earlier.GetDescriptor())) {
    const std::string key = SubKey(section, field->name());
    const std::string was = FormatWholeField(earlier, *field);
    const std::string is = FormatWholeField(next, *field);
    if (field->message_type() == google::protobuf::Struct::descriptor()) {
      const Message& then = GetSection(earlier, *field);
      const Message& now = GetSection(next, *field);
      if (google::protobuf::util::MessageDifferencer::Equals(then, now)) continue;
      changes->push_back(StrFormat("%s was %s and is now %s", key, ToJson(then), ToJson(now)));
    } else if (was != is) {
      changes->push_back(StrFormat("%s was %s and is now %s", key, was, is));
    } else if (field->message_type() != nullptr && !field->is_repeated()) {
      ListChanges(GetSection(earlier, *field), GetSection(next, *field), key, changes);
    }
  }
}

// The keys that decide which tensors a checkpoint holds.
v1::JobSpec ModelKeys(const v1::JobSpec& spec) {
  v1::JobSpec keys;
  if (spec.has_lora()) *keys.mutable_lora() = spec.lora();
  v1::ModelSpec& model = *keys.mutable_model() = spec.model();
  // An earlier release wrote none of the keys that have been added since.
  FillModelDefaults(&model);
  model.clear_from();
  model.clear_base();
  model.clear_preset();
  // Where weights are frozen, it decides whether the biases are among them.
  if (model.has_moe() && model.freeze().empty()) model.mutable_moe()->clear_bias_update_rate();
  if (model.positions() != v1::POSITIONS_LEARNED && !model.top_query()) model.clear_max_positions();
  return keys;
}

// The keys that a run keeps for life. Files may move, since the engine compares a fingerprint of their tokens.
v1::JobSpec LastingKeys(const v1::JobSpec& spec, bool with_date) {
  v1::JobSpec lasting = ModelKeys(spec);
  lasting.set_seed(spec.seed());
  if (spec.has_dpo()) *lasting.mutable_dpo() = spec.dpo();
  v1::DataSpec& data = *lasting.mutable_data() = WithStoredMeanings(spec).data();
  data.clear_train();
  data.clear_eval();
  data.clear_skip();
  data.set_tokenizer(data.tokenizer().empty() || data.tokenizer() == "bytes" ? "bytes" : "a file");
  if (data.chat().has_jinja()) data.mutable_chat()->set_jinja("a file");
  if (!with_date) data.mutable_chat()->clear_date();
  return lasting;
}

// The other keys that decide the weights, but for the length.
v1::JobSpec RecipeKeys(const v1::JobSpec& spec) {
  v1::JobSpec recipe;
  *recipe.mutable_optimizer() = spec.optimizer();
  recipe.mutable_model()->mutable_moe()->set_bias_update_rate(spec.model().moe().bias_update_rate());
  v1::TrainSpec& train = *recipe.mutable_train() = spec.train();
  train.clear_steps();
  train.clear_epochs();
  train.clear_tokens();
  train.clear_micro_batch();
  train.clear_recompute();
  train.clear_max_skipped_steps();
  train.clear_deterministic();
  return recipe;
}

// What `next` asks of a finished run that the run does not have.
std::vector<std::string> ListChangesOfResult(const v1::Manifest& run, const v1::JobSpec& next) {
  const v1::JobSpec& earlier = run.spec();
  v1::JobSpec then = RecipeKeys(earlier);
  v1::JobSpec now = RecipeKeys(next);
  if (next.train().precision() == v1::PRECISION_AUTO) now.mutable_train()->set_precision(earlier.train().precision());
  if (next.train().has_epochs()) {
    then.mutable_train()->set_epochs(earlier.train().epochs());
    now.mutable_train()->set_epochs(next.train().epochs());
  }
  if (next.train().has_tokens()) {
    then.mutable_train()->set_tokens(earlier.train().tokens());
    now.mutable_train()->set_tokens(next.train().tokens());
  }
  std::vector<std::string> changes;
  if (next.train().has_steps() && next.train().steps() < run.state().step()) {
    changes.push_back(StrCat("train.steps is now ", next.train().steps()));
  }
  ListChanges(then, now, "", &changes);

  const auto same_file = [&](const std::string& was, const std::string& is) {
    return was == is || MovedWithRun(was, earlier, next) == is;
  };
  const auto compare_path = [&](std::string_view key, const std::string& was, const std::string& is) {
    if (is.empty() || same_file(was, is)) return;
    changes.push_back(StrFormat("%s was %s and is now %s", key, was.empty() ? "absent" : was, is));
  };
  compare_path("fork_from", earlier.fork_from(), next.fork_from());
  if (!earlier.has_fork_from()) compare_path("model.from", earlier.model().from(), next.model().from());
  // The last step is evaluated only once.
  if (!run.state().last_metrics().has_eval_loss()) return changes;
  if (!next.data().eval().empty() && !std::ranges::equal(earlier.data().eval(), next.data().eval(), same_file)) {
    changes.push_back(StrFormat("data.eval was [%s] and is now [%s]", absl::StrJoin(earlier.data().eval(), ", "),
                                absl::StrJoin(next.data().eval(), ", ")));
  }
  if (earlier.eval().max_rows() != next.eval().max_rows()) {
    changes.push_back(
        StrFormat("eval.max_rows was %d and is now %d", earlier.eval().max_rows(), next.eval().max_rows()));
  }
  return changes;
}

absl::Status CheckOptimizerState(const v1::JobSpec& earlier, const v1::JobSpec& next, const std::string& folder) {
  const v1::OptimizerType type = next.optimizer().type();
  if (earlier.optimizer().type() != v1::OPTIMIZER_TYPE_MUON || type == v1::OPTIMIZER_TYPE_MUON) return absl::OkStatus();
  return absl::FailedPreconditionError(
      StrCat(folder, " holds a run of Muon, which lacks the second moments that optimizer.type ", EnumName(type),
             " needs. Keep muon, or take only its weights with model.from"));
}

}  // namespace

std::string_view LengthKey(const v1::TrainSpec& train) {
  return train.has_steps() ? "train.steps" : train.has_tokens() ? "train.tokens" : "train.epochs";
}

v1::JobSpec WithStoredMeanings(v1::JobSpec spec) {
  WriteOutFirstRelease(spec.mutable_data());
  return spec;
}

std::string MovedWithRun(const std::string& path, const v1::JobSpec& earlier, const v1::JobSpec& next) {
  const auto is_local = [](const std::string& one) { return one.starts_with('/'); };
  if (!is_local(path) || !is_local(earlier.output_dir()) || !is_local(next.output_dir())) return path;
  const std::filesystem::path relative = std::filesystem::path(path).lexically_relative(earlier.output_dir());
  std::string moved = (next.output_dir() / relative).lexically_normal();
  if (moved.size() > 1 && moved.ends_with('/')) moved.pop_back();
  return moved;
}

absl::Status CheckContinuation(const v1::JobSpec& earlier, const v1::JobSpec& next) {
  if (RunsCommand(next) && RunsCommand(earlier)) return absl::OkStatus();
  if (RunsCommand(next) || RunsCommand(earlier)) {
    return absl::FailedPreconditionError(StrCat(next.output_dir(), " holds the checkpoints of a ",
                                                RunsCommand(next)
                                                    ? "model; choose another output_dir for a `command` job"
                                                    : "`command` job; choose another output_dir for a model"));
  }
  const bool with_date = earlier.data().chat().has_date();
  std::vector<std::string> changes;
  ListChanges(LastingKeys(earlier, with_date), LastingKeys(next, with_date), "", &changes);
  if (changes.empty()) return CheckOptimizerState(earlier, next, next.output_dir());
  return absl::FailedPreconditionError(
      StrCat(next.output_dir(), " holds a run with another model, data or seed: ", absl::StrJoin(changes, "; "),
             ". Put those keys back to continue it, or choose another output_dir"));
}

bool LeavesNoStep(const v1::Manifest& run, const v1::JobSpec& next) {
  const v1::TrainerState& state = run.state();
  if (RunsCommand(next)) return false;
  if (next.train().has_steps()) return next.train().steps() <= state.step();
  const v1::TrainSpec& train = run.spec().train();
  if (LengthKey(train) != LengthKey(next.train()) || next.train().epochs() > train.epochs() ||
      next.train().tokens() > train.tokens())
    return false;
  if (state.total_steps() > 0) return state.step() >= state.total_steps();
  // The first release kept no length, but only its last step was short.
  const double full_steps = static_cast<double>(state.sample_cursor()) / train.global_batch();
  return full_steps > static_cast<double>(state.step() - 1) && full_steps < static_cast<double>(state.step());
}

absl::Status CheckContinuation(const v1::Manifest& run, const v1::JobSpec& next) {
  RETURN_IF_ERROR(CheckContinuation(run.spec(), next));
  if (!LeavesNoStep(run, next)) return absl::OkStatus();
  const std::vector<std::string> changes = ListChangesOfResult(run, next);
  if (changes.empty()) return absl::OkStatus();
  const v1::TrainSpec& train = run.spec().train();
  const std::string reached = next.train().has_steps() ? StrCat(run.state().step())
                              : train.has_tokens()     ? StrCat(train.tokens())
                                                       : StrCat(train.epochs());
  const std::string longer = StrCat(LengthKey(next.train()), " above ", reached);
  return absl::FailedPreconditionError(
      StrCat(next.output_dir(), " holds a run that has reached step ", run.state().step(),
             ", so no step is left for these changes: ", absl::StrJoin(changes, "; "),
             ". Choose another output_dir to train afresh, or raise ", longer, " to train on"));
}

absl::Status CheckForkedModel(const v1::JobSpec& earlier, const v1::JobSpec& next) {
  // The reference is a run's first weights, and a fork's are not those of its checkpoint.
  if (next.has_dpo() && !earlier.has_dpo()) {
    return absl::FailedPreconditionError(
        StrCat(next.fork_from(), " is no run of DPO, so a fork has no reference; start from it with model.from"));
  }
  std::vector<std::string> changes;
  ListChanges(ModelKeys(earlier), ModelKeys(next), "", &changes);
  if (changes.empty()) return CheckOptimizerState(earlier, next, next.fork_from());
  return absl::FailedPreconditionError(StrCat(next.fork_from(), " holds another model: ", absl::StrJoin(changes, "; "),
                                              ". Put those keys back, or take only its weights with model.from"));
}

}  // namespace muster
