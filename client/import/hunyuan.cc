// The flags of the Hunyuan trainers, which include those of transformers' Trainer, and of the DeepSpeed launcher.
#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_format.h"
#include "client/import/sources.h"
#include "common/formats/hosts.h"
#include "common/formats/tokenizer_files.h"

namespace muster::client {
namespace {

constexpr std::string_view kHunyuanDefaults = R"(
    per_device_train_batch_size=8 gradient_accumulation_steps=1 learning_rate=5e-5 lr_scheduler_type=linear
    num_train_epochs=3 save_strategy=steps save_steps=500 max_seq_length=2048 seed=42
    adam_beta1=0.9 adam_beta2=0.999 adam_epsilon=1e-8 weight_decay=0 max_grad_norm=1
    lora_rank=64 lora_alpha=8 lora_dropout=0)";
// Where train_dense.py, for the 1.8B and 7B models, differs from train.py.
constexpr std::string_view kHunyuanDenseDefaults = "max_seq_length=4096 min_lr=1e-6 lora_alpha=128";

// The five flags that the trainer passes under names its model ignores have no default here. Left out, they get the
// family's values, which are what it built.
constexpr std::string_view kHunyuanScratchDefaults = R"(
    model_max_length=2048 hidden_size=2048 intermediate_size=8192 num_layers=24 num_attention_heads=16
    num_key_value_heads=16 num_experts=8 moe_intermediate_size=1536 tie_word_embeddings=true)";

void ApplyHunyuanModel(Settings& in, bool dense, ImportedJob* job) {
  if (dense || in.Given("model_name_or_path") || job->typed().model().has_from()) {
    return in.SetAside(
        "model_max_length hidden_size intermediate_size num_layers num_attention_heads num_key_value_heads "
        "num_experts moe_* use_mixed_mlp_moe num_shared_expert use_qk_norm tie_word_embeddings",
        Verdict::kNotNeeded, "the weights' own config gives the model");
  }
  in.Assume(kHunyuanScratchDefaults);
  job->Put("model.family", "hy_v3");
  job->Put("model.head_dim", 128);
  job->Put("model.vocab", 120832);
  if (in.Given("use_qk_norm")) in.Put("use_qk_norm", "model.qk_norm", in.IsOn("use_qk_norm") ? "true" : "false");
  if (in.Given("use_mixed_mlp_moe") && !in.IsOn("use_mixed_mlp_moe")) {
    in.SetAside("num_shared_expert", Verdict::kNotNeeded, "`use_mixed_mlp_moe` is off");
    in.Put("use_mixed_mlp_moe", "model.moe.shared_experts", 0);
  }
}

void ApplyHunyuanTuning(Settings& in, ImportedJob* job) {
  if (in.IsOn("use_lora")) {
    in.SetAside("train_attention_params_only", Verdict::kNotNeeded, "under LoRA only attention's adapters train");
    for (const char* target : {"q_proj", "k_proj", "v_proj", "o_proj"}) job->spec().mutable_lora()->add_targets(target);
    return;
  }
  in.SetAside("lora_*", Verdict::kNotNeeded, "`use_lora` is off");
  if (!in.IsOn("train_attention_params_only")) return;
  // All outside the blocks, and in them the first norm and the MLP or experts with their norm. Each of the three
  // matches something, whether the model is dense, sparse or tied.
  for (const char* glob : {"[!l]*", "layers.*.attention_norm.*", "layers.*.m*"})
    job->spec().mutable_model()->add_freeze(glob);
}

void ApplyHunyuanChat(const Settings& in, bool dense, ImportedJob* job) {
  const v1::JobSpec& typed = job->typed();
  const bool has_tokenizer =
      typed.data().has_tokenizer()
          ? typed.data().tokenizer() != kBytesTokenizer
          : in.Given("tokenizer_name_or_path") || in.Given("model_name_or_path") || typed.model().has_from();
  if (!has_tokenizer && !typed.data().chat().has_jinja()) return job->Put("data.chat.template", "hunyuan");
  job->Put("data.chat.template", "model");
  if (dense || (typed.data().chat().has_template_() && typed.data().chat().template_() != v1::CHAT_TEMPLATE_MODEL))
    return;
  // A row's own reasoning_effort wins, as in the trainer.
  auto& variables = *job->spec().mutable_data()->mutable_chat()->mutable_variables()->mutable_fields();
  variables["is_training"].set_bool_value(true);
  variables["reasoning_effort"].set_string_value("no_think");
}

void ApplyHunyuanSchedule(Settings& in, ImportedJob* job) {
  if (in.Number("max_steps") > 0) {
    in.SetAside("num_train_epochs", Verdict::kNotNeeded, "`max_steps` gives the length");
  } else {
    in.SetAside("max_steps", Verdict::kNotNeeded, "the length is in epochs");
  }
  const std::map<std::string, std::string> decays = {{"linear", "linear"},
                                                     {"cosine", "cosine"},
                                                     {"cosine_with_min_lr", "cosine"},
                                                     {"constant", "constant"},
                                                     {"constant_with_warmup", "constant"}};
  const std::string type = in.Text("lr_scheduler_type");
  if (const auto decay = decays.find(type); decay != decays.end()) {
    in.Put("lr_scheduler_type", "optimizer.decay", decay->second);
  } else {
    in.SetAside("lr_scheduler_type", Verdict::kUnsupported, "the job gets a cosine; see `optimizer.decay`");
  }
  if (type != "cosine_with_min_lr") {
    in.SetAside("min_lr", Verdict::kNotNeeded, "only `cosine_with_min_lr` reads it");
  } else if (in.Text("min_lr").empty()) {
    job->Remark("The rate decays to 0, since the trainer's default `min_lr` of 0.01 is above any usual peak.");
  }
  if (type == "constant") in.SetAside("warmup_*", Verdict::kNotNeeded, "the `constant` schedule has no warm-up");
  if (const double warmup = in.Number("warmup_steps"); warmup > 0) {
    in.SetAside("warmup_ratio", Verdict::kNotNeeded, "`warmup_steps` gives the warm-up");
    if (warmup >= 1)
      return in.Put("warmup_steps", "optimizer.warmup_steps", absl::StrFormat("%.0f", std::floor(warmup)));
    in.Put("warmup_steps", "optimizer.warmup_ratio", in.Text("warmup_steps"));
  } else {
    in.SetAside("warmup_steps", Verdict::kNotNeeded, "0 leaves the warm-up to `warmup_ratio`");
  }
}

void ApplyHunyuanSaving(Settings& in, ImportedJob* job) {
  const std::string strategy = in.Choice("save_strategy", "steps no epoch best");
  if (strategy == "no") {
    in.SetAside("save_steps", Verdict::kNotNeeded, "`save_strategy` is `no`");
    in.Put("save_strategy", "checkpoint.every", 0);
  } else if (strategy != "steps") {
    in.SetAside("save_strategy", Verdict::kUnsupported, "the job saves every `save_steps` steps");
  }
  // Without a limit the trainer keeps every checkpoint.
  if (!in.Given("save_total_limit") && strategy == "steps" && in.Number("save_steps") >= 1) {
    job->Put("checkpoint.keep_every", in.Text("save_steps"));
  }
}

void ApplyDeepSpeedLauncher(Settings& in, ImportedJob* job) {
  if (in.Given("hostfile")) {
    in.SetAside("num_gpus num_nodes", Verdict::kUnsupported, "the hostfile gives the ranks; edit it");
    const absl::StatusOr<HostList> list = ReadHostList(in.Text("hostfile"));
    if (!list.ok()) return job->Fail(absl::StrCat(in.Origin("hostfile"), ": ", list.status().message()));
    in.Put("hostfile", "parallel.data", list->pins.size());
  } else if (in.Given("num_gpus")) {
    in.Put("num_gpus", "parallel.data", in.Count("num_gpus") * in.Count("num_nodes"));
  } else {
    in.SetAside("num_nodes", Verdict::kUnsupported, "it gives no number of ranks without `num_gpus`");
  }
}

}  // namespace

const RuleTable& HunyuanRules() {
  static const auto* const table = new RuleTable{
      "hunyuan",
      "Hunyuan trainer",
      {
          Rule::Copied("model_name_or_path", "model.from", "the size flags are then not needed"),
          Rule::Copied("tokenizer_name_or_path", "data.tokenizer"),
          Rule::Copied("train_data_file", "data.train", "read with the tokenizer's own chat template"),
          Rule::Applied("deepspeed", "that config is imported too"),
          Rule::Copied("output_dir", "output_dir"),
          Rule::NotNeeded("do_train", "a job always trains"),
          Rule::Copied("per_device_train_batch_size", "train.micro_batch"),
          Rule::Applied("gradient_accumulation_steps", "a factor of `train.global_batch`"),
          Rule::Applied("gradient_checkpointing", "`train.recompute: full`"),
          Rule::Applied("bf16 fp16", "`train.precision`"),
          Rule::Copied("learning_rate", "optimizer.lr"),
          Rule::Copied("min_lr", "optimizer.min_lr", "a rate, not a ratio"),
          Rule::Copied("warmup_ratio", "optimizer.warmup_ratio"),
          Rule::Applied("warmup_steps", "`optimizer.warmup_steps`, or below 1 `optimizer.warmup_ratio`"),
          Rule::Applied("lr_scheduler_type", "`optimizer.decay`, for the linear, cosine and constant kinds"),
          Rule::Copied("adam_beta1", "optimizer.beta1"),
          Rule::Copied("adam_beta2", "optimizer.beta2"),
          Rule::Copied("adam_epsilon", "optimizer.eps"),
          Rule::Copied("weight_decay", "optimizer.weight_decay"),
          Rule::Copied("max_grad_norm", "optimizer.clip_norm"),
          Rule::Copied("seed", "seed", "Muster draws other numbers from it"),
          Rule::Copied("max_steps", "train.steps"),
          Rule::Copied("num_train_epochs", "train.epochs"),
          Rule::Applied("save_strategy", "`steps`, or `no` for `checkpoint.every: 0`; others are unsupported"),
          Rule::Copied("save_steps", "checkpoint.every"),
          Rule::Copied("save_total_limit", "checkpoint.keep", "without it all are kept, by `checkpoint.keep_every`"),
          Rule::NotNeeded("logging_steps logging_dir logging_strategy report_to", "every step's metrics are recorded"),
          Rule::Copied("max_seq_length", "data.seq_len", "it counts inputs, so a row keeps one token more"),
          Rule::Copied("model_max_length", "model.max_positions"),
          Rule::Copied("hidden_size", "model.hidden"),
          Rule::Copied("intermediate_size", "model.ffn"),
          Rule::Copied("num_layers", "model.layers"),
          Rule::Copied("num_attention_heads", "model.heads"),
          Rule::Copied("num_key_value_heads", "model.kv_heads"),
          Rule::Copied("num_experts", "model.moe.experts"),
          Rule::Copied("moe_intermediate_size", "model.moe.ffn"),
          Rule::Copied("moe_topk", "model.moe.top_k", "the trainer ignored it and used 8"),
          Rule::Copied("moe_layer_num_skipped", "model.moe.dense_layers", "the trainer ignored it and used 1"),
          Rule::Copied("num_shared_expert", "model.moe.shared_experts", "the trainer ignored it and used 1"),
          Rule::Copied("tie_word_embeddings", "model.tie_embeddings"),
          Rule::Applied("use_mixed_mlp_moe", "off is `model.moe.shared_experts: 0`; the trainer always had it on"),
          Rule::Applied("use_qk_norm", "`model.qk_norm`; the trainer always had it on"),
          Rule::NotNeeded("use_flash_attn dataloader_num_workers",
                          "Muster chooses its kernels and maps its data into memory"),
          Rule::Applied("use_lora", "`lora`, with the targets `q_proj`, `k_proj`, `v_proj` and `o_proj`"),
          Rule::Copied("lora_rank", "lora.rank"),
          Rule::Copied("lora_alpha", "lora.alpha", "8 by default, and 128 in the dense trainer"),
          Rule::Copied("lora_dropout", "lora.dropout"),
          Rule::Applied("train_attention_params_only", "`model.freeze`, for all but attention's maps and its QK norms"),
          Rule::Applied("model_size", "it chooses the dense trainer's defaults; the template tells where an answer is"),
          Rule::Unsupported("optim", "the job gets AdamW", "adamw_torch"),
          Rule::Unsupported("use_dummy_data", "give `data.train`", "off"),
          Rule::NotNeeded("max_position_embeddings vocab_size type_vocab_size layer_norm_eps complex_data cache_dir",
                          "the trainer never read it"),
          Rule::Unsupported("resume_from_checkpoint",
                            "its optimiser state is not read; give its weights as `model.from`"),
          Rule::Copied("hostfile", "resources.hostfile", "it also gives `parallel.data`"),
          Rule::Applied("num_gpus num_nodes", "their product is `parallel.data`"),
          Rule::Unsupported("include exclude", "edit the hostfile, or set `resources.pins`"),
          Rule::NotNeeded("master_addr master_port local_rank", "the coordinator brings the ranks together"),
      }};
  return *table;
}

std::vector<Answer> ApplyHunyuanFlags(const TrainerCommand& command, std::string* deepspeed_config, ImportedJob* job) {
  Settings in(HunyuanRules(), command.flags, job);
  const bool dense = in.Given("model_size") || std::ranges::any_of(command.other_words, [](const Answer& word) {
                       return word.setting.name.ends_with("train_dense.py");
                     });
  in.Assume(kHunyuanDefaults);
  if (dense) in.Assume(kHunyuanDenseDefaults);
  if (!deepspeed_config->empty()) in.SetAside("deepspeed", Verdict::kNotNeeded, "muster's own --deepspeed replaces it");
  if (in.Given("deepspeed")) *deepspeed_config = in.Text("deepspeed");
  ApplyHunyuanModel(in, dense, job);
  ApplyHunyuanTuning(in, job);
  ApplyHunyuanSchedule(in, job);
  ApplyHunyuanSaving(in, job);
  ApplyDeepSpeedLauncher(in, job);
  job->Put("train.precision", "fp32");
  for (const char* precision : {"bf16", "fp16"}) {
    if (in.IsOn(precision)) in.Put(precision, "train.precision", precision);
  }
  if (in.IsOn("gradient_checkpointing")) in.Put("gradient_checkpointing", "train.recompute", "full");
  ApplyHunyuanChat(in, dense, job);
  job->PutAccumulation(in.Count("gradient_accumulation_steps"), in.Origin("gradient_accumulation_steps"));
  in.CopyToJob();
  return in.answers();
}

}  // namespace muster::client
