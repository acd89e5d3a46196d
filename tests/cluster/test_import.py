"""`muster import`: what each source's settings become, and that the result trains."""

import fnmatch
import json
import shlex
from pathlib import Path

import pytest
import yaml

from .cli import ROOT, Muster, metrics_file
from .specs import Json

ZERO3: Json = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 5e2, "initial_scale_power": 10, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "reduce_bucket_size": "auto",
    },
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}

# Every flag of the original programs, each with a value that they take.
MINDSPORE_FLAGS = """
    mode=7B run_type=train seq_length=64 vocab_size=300 embedding_size=64 num_layers=4 num_heads=4 param_init_type=fp16
    use_rope=True use_flash_attention=False softmax_compute_fp32=FP16 top_query_softmax_fp32=FP32 use_moe=1
    enable_alltoall=0 distribute=true device_target=Ascend device_id=0 device_num=8 parallel_mode=semi_auto_parallel
    stage_num=2 micro_size=4 op_level_model_parallel_num=2 tensor_model_parallel_num=2 per_batch_size=2
    micro_batch_interleaved=2 optimizer_shard=2 opt_offload=1 word_emb_dp=0 full_batch=0 recompute=False
    recompute_slice_activation=1 select_recompute=False sequence_parallel=True pipeline_config_filename=p
    hccl_connect_time=7200 optimizer=adam weight_decay=0.1 start_lr=2e-5 end_lr=1e-6 warmup_step=10 decay_steps=1e2
    epoch_size=1 sink_size=4 train_iters=9 data_url=d eval_data_url=e multi_data_url=m train_url=t
    data_column_name=input_ids data_start_index=1 eod_id=2 eod_reset=1 offline=1 train_and_eval_mode=1
    enable_profiler=True save_graph=False save_checkpoint=True save_checkpoint_steps=3 save_steps=3
    keep_checkpoint_max=1 save_checkpoint_path=c ckpt_save_sir=c ckpt_name_prefix=n save_checkpoint_bucket_dir=b
    save_strategy_bucket_dir=b save_summary_bucket_dir=b pre_trained=w has_trained_epoches=1 has_trained_steps=1
    load_checkpoint_bucket_dir=b train_ckpt_name_load=n load_ckpt_num=1 restore_ckpt_name_prefix=n restore_steps=1
    incremental_training=1 strategy_load_ckpt_path=s load_ckpt_obs_path=b load_ckpt_local_path=l load_ckpt_name=n
    load_obs_ckptname=n load_filter_ckpt_bucket_dir=b load_ckpt_path=l base_model_type=alpha tokenizer_path=t export=1
    src_language=a tag_language=b frequency_penalty=1.5 presence_penalty=0.3 top_k=1 top_p=0.9 max_generate_length=9
    end_token=9 use_past=true use_pynative_op=0 input=i input_file=i output_file=o"""
HUNYUAN_FLAGS = """
    model_name_or_path=m tokenizer_name_or_path=m train_data_file=d.jsonl deepspeed=ds.json output_dir=o do_train
    per_device_train_batch_size=1 gradient_accumulation_steps=1 gradient_checkpointing bf16 learning_rate=1e-5
    min_lr=1e-6 warmup_ratio=0.01 lr_scheduler_type=cosine_with_min_lr max_steps=50 save_strategy=steps save_steps=50
    logging_steps=1 max_seq_length=8192 model_max_length=262144 hidden_size=2048 intermediate_size=6912 num_layers=48
    num_attention_heads=32 num_key_value_heads=4 num_experts=128 moe_topk=8 moe_intermediate_size=768
    moe_layer_num_skipped=1 use_mixed_mlp_moe num_shared_expert=1 use_qk_norm"""


class Importer:
    def __init__(self, muster: Muster) -> None:
        self._muster = muster

    def __call__(self, line: str, config: Json | None = None) -> Json:
        """With a config, it is in ds.json."""
        Path("job.yaml").unlink(missing_ok=True)
        if config is not None:
            Path("ds.json").write_text(json.dumps(config, indent=2))
        result: Json = json.loads(self._muster.run("import", "--json", "--to", "job.yaml", *shlex.split(line)).stdout)
        return result

    def error(self, line: str, config: Json | None = None) -> str:
        Path("ds.json").write_text(json.dumps(config, indent=2))
        message = self._muster.run("import", "--to", "refused.yaml", *shlex.split(line), status=2).stderr
        assert not Path("refused.yaml").exists()
        return message


@pytest.fixture
def importer(muster: Muster, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Importer:
    monkeypatch.chdir(tmp_path)
    return Importer(muster)


def answers(result: Json) -> dict[str, str]:
    return {key["key"]: key["answer"] for key in result["keys"]}


def as_flags(names_and_values: str) -> str:
    return " ".join(f"--{word}" for word in names_and_values.split())


def batch(result: Json) -> tuple[int, int, int]:
    job = result["job"]
    return job["train"]["global_batch"], job["train"]["micro_batch"], job.get("parallel", {}).get("data", 1)


def test_the_manual_has_the_tables(muster: Muster) -> None:
    tables = muster.run("import", "--tables").stdout
    assert (ROOT / "docs/migrating.md").read_text().endswith(tables), "end it with `muster import --tables`"


@pytest.mark.parametrize(("trainer", "flags"), [("pengcheng", MINDSPORE_FLAGS), ("hunyuan", HUNYUAN_FLAGS)], ids=len)
def test_every_flag_has_an_answer(importer: Importer, trainer: str, flags: str) -> None:
    result = importer(f"--trainer {trainer} -- {as_flags(flags)} --novel 1", ZERO3)
    assert {word.split("=")[0] for word in flags.split()} <= answers(result).keys()
    assert [key["key"] for key in result["keys"] if "unknown" in key["reason"]] == ["novel"]
    assert "# Unsupported: novel: " in Path("job.yaml").read_text()


def test_auto_takes_the_flags_and_the_result_trains(importer: Importer, muster: Muster) -> None:
    Path("train.sh").write_text(f"""#!/bin/bash
        export NCCL_DEBUG=WARN HF_TOKEN=hush
        HOST_GPU_NUM=2; data="{ROOT}/examples"
        deepspeed --master_addr 127.0.0.1 train.py --deepspeed ds.json --do_train \\
          --train_data_file "${{data}}/translations.jsonl" --output_dir 'my run' --fp16 --max_steps 2 \\
          --per_device_train_batch_size 1 --gradient_accumulation_steps=3 --max_seq_length 192 --num_layers 2 \\
          --hidden_size 16 --intermediate_size 16 --num_attention_heads 2 --num_key_value_heads 1 --num_experts 4 \\
          --moe_topk 2 --moe_intermediate_size 8 2>&1 | tee log.txt""")
    result = importer("--trainer hunyuan --flags train.sh --set model.vocab=257 --set model.head_dim=8", ZERO3)
    job = result["job"]
    assert result["open"] == result["notes"] == []
    assert batch(result) == (6, 1, 2)
    assert job["train"]["loss_scale"] == {"initial": 1024, "window": 500}
    assert (job["parallel"]["zero"], job["parallel"]["offload"]) == (3, True)
    assert [job["optimizer"][key] for key in ("beta2", "weight_decay", "clip_norm", "decay")] == [0.999, 0, 1, "linear"]
    assert job["env"] == {"NCCL_DEBUG": "WARN"}
    assert "hush" not in json.dumps(result)
    assert [key for key, answer in answers(result).items() if answer == "unsupported"] == ["fp16.hysteresis"]

    assert muster("run", "job.yaml")["state"] == "COMPLETED"
    assert [step["loss_scale"] for step in metrics_file("my run")] == [1024, 1024]


def test_a_loss_scale_needs_fp16(importer: Importer) -> None:
    result = importer("--deepspeed ds.json --set train.precision=bf16", ZERO3)
    assert "loss_scale" not in result["job"]["train"]
    assert answers(result)["fp16.hysteresis"] == "not needed"
    assert any("model.layers" in fault for fault in result["open"])
    fixed = importer("--deepspeed ds.json", {"fp16": {"enabled": True, "loss_scale": 128}})
    assert fixed["job"]["train"]["loss_scale"] == {"initial": 128, "factor": 1}


def test_batch_arithmetic(importer: Importer) -> None:
    total, micro, rounds = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    four_ranks = "--deepspeed ds.json --set parallel.data=4"
    assert batch(importer(four_ranks, {micro: 3, rounds: 5})) == (60, 3, 4)
    assert batch(importer(four_ranks, {total: 1.2e2, rounds: 5})) == (120, 6, 4)
    assert batch(importer("--deepspeed ds.json", {total: 120, micro: 3, rounds: 5})) == (120, 3, 8)
    assert "ds.json:2: train_batch_size=100 is not" in importer.error(four_ranks, {total: 100, micro: 3, rounds: 5})
    # A literal wins over a flag's default, but not over a flag.
    with_flags = "--deepspeed ds.json --trainer hunyuan -- IP_LIST=192.0.2.1,192.0.2.2 HOST_GPU_NUM=2"
    result = importer(with_flags, {micro: 3})
    assert batch(result) == (12, 3, 4)
    assert [pin["host"][-1] for pin in result["job"]["resources"]["pins"]] == ["1", "1", "2", "2"]
    assert "disagree" in importer.error(f"{with_flags} --gradient_accumulation_steps 2", {rounds: 1})
    assert "disagree" in importer.error(f"{with_flags} --bf16", {"bf16": {"enabled": False}})


def test_deepspeed_optimizer_and_scheduler(importer: Importer) -> None:
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-3, "betas": [0.8, 0.99]}},
        "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 1e3, "cos_min_ratio": 0.1}},
    }
    job = importer("--deepspeed ds.json", config)["job"]
    wanted = {"lr": 2e-3, "min_lr": 2e-4, "beta1": 0.8, "beta2": 0.99, "weight_decay": 0, "decay_steps": 1000}
    assert wanted.items() <= job["optimizer"].items()
    assert (job["train"]["steps"], job["optimizer"]["warmup_steps"]) == (1000, 1000)
    notes = importer("--deepspeed ds.json --set optimizer.lr=1", config)["notes"]
    assert "--set optimizer.lr replaces ds.json:5: optimizer.params.lr=0.002." in notes


def test_what_a_config_leaves_open_is_as_its_source_has_it(importer: Importer) -> None:
    def optimizer(config: Json, more: str = "") -> Json:
        found: Json = importer(f"--deepspeed ds.json --set model.from=m {more}", config)["job"]["optimizer"]
        return found

    def adam(**params: object) -> Json:
        return {"optimizer": {"type": "AdamW", "params": params}}

    def scheduler(kind: str, **params: object) -> Json:
        return {"scheduler": {"type": kind, "params": {"total_num_steps": 2000} | params}}

    of_transformers = {"lr": 5e-5, "decay": "linear", "beta2": 0.999, "weight_decay": 0, "clip_norm": 1}
    assert of_transformers.items() <= optimizer(adam(lr="auto")).items()
    assert of_transformers.items() <= optimizer(ZERO3).items()
    assert batch(importer("--deepspeed ds.json --set parallel.data=2", ZERO3)) == (16, 8, 2)
    assert {"lr": 1e-3, "decay": "constant", "clip_norm": 1}.items() <= optimizer(adam(eps=1e-6)).items()
    assert optimizer(adam(lr="auto"), "--trainer hunyuan -- --learning_rate 3e-6")["lr"] == 3e-6
    assert optimizer({"gradient_clipping": 0})["clip_norm"] == 0

    assert optimizer(adam(lr=2e-5) | scheduler("WarmupDecayLR"))["lr"] == 1e-3
    assert optimizer(adam(lr=2e-5) | scheduler("WarmupDecayLR", warmup_max_lr=3e-4))["lr"] == 3e-4
    assert optimizer(adam(lr="auto") | scheduler("WarmupDecayLR", warmup_max_lr="auto"))["lr"] == 5e-5
    assert optimizer(adam(lr=2e-5) | scheduler("WarmupLR"))["lr"] == 2e-5


def test_warmup_steps_below_one_are_a_ratio(importer: Importer) -> None:
    def warmup(flags: str) -> Json:
        optimizer = importer(f"--trainer hunyuan -- {flags}")["job"]["optimizer"]
        return {key: value for key, value in optimizer.items() if key.startswith("warmup")}

    assert warmup("--warmup_steps 0.03 --warmup_ratio 0.5") == {"warmup_ratio": 0.03}
    assert warmup("--warmup_steps 2.5") == {"warmup_steps": 2}
    assert warmup("--warmup_steps 0 --warmup_ratio 0.5") == {"warmup_ratio": 0.5}


def test_hunyuan_keeps_the_models_template_and_the_trainers_defaults(importer: Importer) -> None:
    job = importer("--trainer hunyuan -- --model_name_or_path m")["job"]
    variables = {"is_training": True, "reasoning_effort": "no_think"}
    assert job["data"]["chat"] == {"template": "model", "variables": variables}
    assert job["data"]["chat"] == yaml.safe_load((ROOT / "examples/hunyuan.yaml").read_text())["data"]["chat"]
    assert (job["optimizer"]["lr"], job["data"]["seq_len"]) == (5e-5, 2048)


@pytest.mark.parametrize(
    ("example", "flags"),
    [
        ("hunyuan-dense", "model_size=1.8B max_steps=30 save_steps=30 learning_rate=1e-5 max_seq_length=4096"),
        (
            "hunyuan-dense-lora",
            "model_size=7B max_steps=30 save_steps=30 learning_rate=2e-4 min_lr=1e-5 use_lora lora_dropout=0.05",
        ),
        (
            "hunyuan-lora",
            "num_gpus=8 max_steps=200 save_steps=100 learning_rate=1e-5 min_lr=1e-6 max_seq_length=8192 use_lora "
            "lora_rank=64 lora_alpha=128 lora_dropout=0.1 moe_topk=8 use_mixed_mlp_moe",
        ),
    ],
    ids=["dense", "dense-lora", "lora"],
)
def test_a_hunyuan_recipe_imports_as_its_example(importer: Importer, example: str, flags: str) -> None:
    shared = """model_name_or_path=m tokenizer_name_or_path=m deepspeed=ds.json per_device_train_batch_size=1 bf16
        gradient_checkpointing lr_scheduler_type=cosine_with_min_lr warmup_ratio=0.01 hidden_size=2048 use_qk_norm"""
    result = importer(f"--trainer hunyuan -- {as_flags(shared)} {as_flags(flags)}", ZERO3)
    assert "unsupported" not in answers(result).values()
    job, wanted = result["job"], yaml.safe_load((ROOT / f"examples/{example}.yaml").read_text())
    assert (job.get("lora"), job["train"]) == (wanted.get("lora"), wanted["train"])
    assert job["data"]["chat"] == wanted["data"].get("chat", {"template": "model"})
    assert job["data"]["seq_len"] == wanted["data"]["seq_len"]
    # PyYAML takes 1e-5 for text.
    assert {key: float(value) for key, value in wanted["optimizer"].items()}.items() <= job["optimizer"].items()


def test_each_hunyuan_trainer_has_its_own_alpha(importer: Importer) -> None:
    assert importer("--trainer hunyuan -- train.py --use_lora")["job"]["lora"]["alpha"] == 8
    assert importer("--trainer hunyuan -- train_dense.py --use_lora")["job"]["lora"]["alpha"] == 128
    assert "lora" not in importer("--trainer hunyuan -- --use_lora False --lora_rank 4")["job"]


def test_training_only_attention_freezes_all_else(importer: Importer) -> None:
    globs = importer("--trainer hunyuan -- --train_attention_params_only")["job"]["model"]["freeze"]
    attention = {f"layers.10.attention.{name}.weight" for name in ("q", "k", "v", "out", "q_norm", "k_norm")}
    always = {"embedding.weight", "layers.10.attention_norm.weight", "layers.10.mlp_norm.weight", "final_norm.weight"}
    others = {"head.weight", "layers.0.mlp.up.weight", "layers.1.moe.router.weight", "layers.1.moe.experts.3.up.weight"}
    assert {name for glob in globs for name in fnmatch.filter(attention | always | others, glob)} == always | others
    assert all(fnmatch.filter(always, glob) for glob in globs)


def test_pangu_preset_gives_way_to_flags(importer: Importer) -> None:
    result = importer("--trainer pangu -- --model 13B --device_num 64 --per_batch_size 0 --start_lr 3e-5")
    job = result["job"]
    assert batch(result) == (64, 8, 8)
    assert [job["model"][key] for key in ("hidden", "layers", "final_norm")] == [5120, 40, "before_top_query"]
    wanted = {"lr": 3e-5, "min_lr": 1e-6, "bias_correction": False, "decay_from": "start", "beta2": 0.95}
    assert wanted.items() <= job["optimizer"].items()
    assert (job["data"]["shuffle"], job["data"]["reset_documents"], job["data"]["eod_id"]) == (False, True, 9)

    result = importer("--trainer pangu-pipeline -- --mode 200B --device_num 512 --optimizer lamb")
    job = result["job"]
    assert batch(result) == (64, 1, 2)
    assert [job["parallel"][key] for key in ("pipeline", "tensor", "embedding")] == [16, 16, "split"]
    assert (job["model"]["final_norm"], job["train"]["loss_scale"]) == ("last", {"initial": 2**32, "window": 1000})
    assert "bias_correction" not in job["optimizer"]


def test_pengcheng_from_an_ini_trains(importer: Importer, muster: Muster) -> None:
    sizes = "embedding_size=16 num_layers=2 num_heads=2 seq_length=16 vocab_size=257 use_rope=True recompute=False"
    layout = "stage_num=2 op_level_model_parallel_num=1 micro_size=2 epoch_size=1"
    Path("flags.ini").write_text("\n".join(["[config]", *sizes.split(), *layout.split()]))
    result = importer(f"--trainer pengcheng --flags flags.ini --set train.steps=2 -- --data_url '{ROOT}/docs/data.md'")
    job = result["job"]
    assert "Another setting takes the place of epoch_size=1." in result["notes"]
    assert (job["model"]["positions"], job["optimizer"]["beta2"]) == ("rope", 0.98)
    assert "recompute" not in job["train"]
    assert muster("run", "job.yaml")["state"] == "COMPLETED"
    assert metrics_file("runs/job")[0]["loss_scale"] == 2**21


def test_ascend_launcher_becomes_a_command(importer: Importer, muster: Muster) -> None:
    devices = [{"device_id": "5", "rank_id": "0"}, {"device_id": "6", "rank_id": "1"}]
    Path("hccl.json").write_text(json.dumps({"server_list": [{"server_id": "192.0.2.10", "device": devices}]}))
    Path("flags.ini").write_text("[config]\nepoch_size=8\n")
    flags = "--run_script_dir train.py --hyper_parameter_config_dir flags.ini --hccl_config_dir hccl.json"
    assert importer(f"--trainer ascend-launcher -- {flags} --data_dir 'a b'")["open"] == []
    resolved = muster.run("check", "job.yaml", "--json").stdout
    assert all(word in resolved for word in ('"--data_dir=a b"', '"--device_num=2"', '"--epoch_size=8"'))


def test_bad_input_writes_nothing(importer: Importer) -> None:
    stage = "ds.json:3: zero_optimization.stage=4: parallel.zero: 4 is out of range"
    assert stage in importer.error("--deepspeed ds.json", {"zero_optimization": {"stage": 4}})
    assert "is not a DeepSpeed config" in importer.error("--deepspeed ds.json", {})
    assert "did you mean train.steps" in importer.error("--deepspeed ds.json --set train.step=1", ZERO3)
    assert "--trainer must say" in importer.error("-- --num_layers 2")
    assert "mode=9B: give one of" in importer.error("--trainer pengcheng -- --mode 9B")
    assert "device_num=12 is not a multiple" in importer.error("--trainer pangu -- --device_num 12")
    assert '"3" belongs to no flag' in importer.error("--trainer pangu -- --num_layers 2 3")
    Path("train.sh").write_text("\n--num_layers $(touch ran)")
    assert "train.sh:2: " in importer.error("--trainer pangu --flags train.sh")
    assert not Path("ran").exists()


def test_no_file_is_overwritten(muster: Muster, tmp_path: Path) -> None:
    file = tmp_path / "job.yaml"
    file.write_text("mine")
    assert "exists" in muster.run("import", "--to", file, "--trainer", "pangu", status=2).stderr
    assert file.read_text() == "mine"
