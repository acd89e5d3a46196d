"""Past each limit of docs/limits.md on a file, `muster` refuses clearly, within a cap on its memory and CPU time."""

import json
import os
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest

from .cli import Muster

MIB = 1 << 20
# Far above what any case needs, and far below what each would take without its limit.
CAPS = ("prlimit", f"--data={768 * MIB}", "--cpu=20", "--core=0")
MODEL = "model: {layers: 1, hidden: 8, heads: 2}\n"
REST = "data: {train: [job.yaml]}\ntrain: {steps: 1}\n"
CONFIG = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 300, "n_positions": 256}

# An integer stands for a sparse file of that size, and a path for a link.
Content = str | bytes | int | Path
Files = dict[str, Content]


def job(text: Content) -> Files:
    return {"job.yaml": text}


def hosts(text: Content) -> Files:
    return job("{command: [a], resources: {hostfile: hosts}}") | {"hosts": text}


def ini(text: str) -> Files:
    return job("{command: [a], arguments_file: a.ini}") | {"a.ini": "[config]\nepoch_size=1\n" + text}


def weights(files: Files) -> Files:
    return job("model: {from: .}\n" + REST) | {"config.json": json.dumps(CONFIG)} | files


def safetensors(header: str) -> Files:
    return weights({"model.safetensors": struct.pack("<Q", len(header)) + header.encode()})


def tokenizer(vocab: dict[str, int], **parts: object) -> Files:
    text = json.dumps({"model": {"vocab": vocab, "merges": []}, **parts})
    return job(MODEL + "data: {train: [job.yaml], tokenizer: t.json, eod_id: 0}\ntrain: {steps: 1}") | {"t.json": text}


def normalizers(count: int, content: str) -> Files:
    step = {"type": "Replace", "pattern": {"String": "a"}, "content": content}
    return tokenizer({"a": 0}, normalizer={"type": "Sequence", "normalizers": [step] * count})


def numbered(line: str, count: int) -> str:
    return "".join(line.replace("@", str(i)) for i in range(count))


def laughs() -> str:
    return "k0: &k0 x\n" + "".join(f"k{i + 1}: &k{i + 1} [{f'*k{i}, ' * 9}]\n" for i in range(12))


CHECKS: dict[str, tuple[Callable[[], Files], str]] = {
    "job size": (lambda: job(1 << 40), "larger than 4194304 bytes"),
    "endless job": (lambda: job(Path("/dev/zero")), "larger than 4194304 bytes"),
    "brackets": (lambda: job("[" * 4_000_000), "nested more than 16 levels"),
    "dashes": (lambda: job("- " * 2_000_000), "nested more than 16 levels"),
    "aliases": (lambda: job(laughs()), "aliases expand to too much"),
    "values": (lambda: job("{command: [" + "a," * 2_000_000 + "]}"), "more than 1000000 keys and values"),
    "key length": (lambda: job("? " + "k" * MIB + "\n: 1"), "a key is longer than 1024 bytes"),
    "list length": (lambda: job(MODEL + "data: {train: [" + "a," * 70_000 + "]}"), "the limit is 65536"),
    "faults": (lambda: job("command: [a]\npass_env: [" + "1," * 65_000 + "]"), "and more faults"),
    "resolved size": (lambda: job(f"command: [&a {'a' * MIB}{', *a' * 9}]"), "the limit is 8388608"),
    "path length": (lambda: job(MODEL + "data: {train: " + "a/" * MIB + "}"), "too long for a path"),
    "long value": (lambda: job("command: " + "a " * MIB), "is one string with spaces"),
    "ranks": (lambda: job("{command: [a], ranks: 1e9}"), "at most 65536"),
    "hostfile size": (lambda: hosts(1 << 40), "larger than 16777216 bytes"),
    "slots": (lambda: hosts("a slots=4097"), "from 1 to 4096"),
    "hosts": (lambda: hosts(numbered("h@\n", 1_000_000)), "more than 65536 slots"),
    "rank table": (lambda: hosts('{"server_list": [' + "{}," * 5_000_000 + "]}"), "more than 1000000 keys"),
    "ini size": (lambda: ini("#" * MIB), "larger than 131072 bytes"),
    "ini keys": (lambda: ini(numbered("k@=\n", 14_000)), "limit of 1000 keys"),
    "ini references": (lambda: ini(f"a={'a' * 100_000}\n" + numbered("k@=%(a)s\n", 900)), "expands without end"),
    "config size": (lambda: weights({"config.json": 1 << 40}), "larger than 134217728 bytes"),
    "endless config": (lambda: weights({"config.json": Path("/dev/zero")}), "is a pipe or a device"),
    "config nesting": (lambda: weights({"config.json": "[" * (20 * MIB)}), "the limit is 64 levels"),
    "header length": (lambda: weights({"model.safetensors": struct.pack("<Q", 1 << 40)}), "no valid header"),
    "header nesting": (lambda: safetensors('{"a":' + "[" * (20 * MIB)), "the limit is 64 levels"),
    "header values": (lambda: safetensors('{"a":[' + "{}," * 10_000_000 + "0]}"), "more than 8000000 values"),
    "manifest size": (lambda: weights({"COMMITTED": "", "manifest.json": 1 << 40}), "larger than 2147483648 bytes"),
    "token ids": (lambda: tokenizer({"a": 16_000_000}), "but it has only 1 tokens"),
    "added token": (lambda: tokenizer({"a": 0}, added_tokens=[{"id": 1, "content": "a" * MIB}]), "than 1024 bytes"),
    "tokenizer steps": (lambda: normalizers(100_000, "b"), "more than 32 normalizers"),
    "text growth": (lambda: normalizers(30, "aa"), "more than 256 times longer"),
}
IMPORTS: dict[str, tuple[str, Callable[[], str], str]] = {
    "config size": ("--deepspeed", lambda: " " * (2 * MIB), "larger than 1048576 bytes"),
    "config keys": ("--deepspeed", lambda: "{" + numbered('"k@": null,', 60_000) + "}", "more than 4096 keys"),
    "flags": ("--flags", lambda: numbered("--k@ ", 50_000) * 2, "more than 4096 words"),
    "variables": ("--flags", lambda: "a=aaaa\n" + "a=$a$a$a$a\n" * 30, "so much expansion"),
}


@pytest.fixture
def capped(muster: Muster) -> Muster:
    return replace(muster, launcher=CAPS)


def write(folder: Path, files: Files) -> Path:
    for name, content in files.items():
        path = folder / name
        if isinstance(content, Path):
            path.symlink_to(content)
        elif isinstance(content, int):
            path.touch()
            os.truncate(path, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / "job.yaml"


@pytest.mark.parametrize("case", CHECKS)
def test_check_refuses(capped: Muster, tmp_path: Path, case: str) -> None:
    files, words = CHECKS[case]
    errors = capped.run("check", write(tmp_path, files()), status=2).stderr
    assert len(errors) < 20_000
    assert words in errors


@pytest.mark.parametrize("case", IMPORTS)
def test_import_refuses(capped: Muster, tmp_path: Path, case: str) -> None:
    flag, text, words = IMPORTS[case]
    source = tmp_path / "source"
    source.write_text(text())
    done = capped.run("import", "--to", tmp_path / "job.yaml", "--trainer", "hunyuan", flag, source, status=2)
    assert words in done.stderr


def test_the_largest_rank_table_loads(capped: Muster, tmp_path: Path) -> None:
    def server(host: int) -> dict[str, object]:
        devices = [{"device_id": str(i), "device_ip": "192.0.2.1", "rank_id": str(8 * host + i)} for i in range(8)]
        return {"server_id": f"host-{host}", "device": devices}

    table = json.dumps({"server_list": [server(host) for host in range(8192)]}, indent=2)
    assert capped("check", write(tmp_path, hosts(table)))["ranks"] == 65536


def test_the_largest_map_prints(capped: Muster, tmp_path: Path) -> None:
    text = "command: [a]\nenv:\n" + numbered(f"  {'K' * 40}@: v\n", 65_536)
    assert len(capped("check", write(tmp_path, job(text)))["env"]) == 65_536
