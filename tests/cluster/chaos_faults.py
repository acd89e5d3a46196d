"""The faults of the chaos run, and the incident that each must give."""

import math
import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from .cli import Job, nodes, pids
from .cluster import COORDINATOR, Cluster
from .mounts import FuseMount, hide, reveal
from .processes import wait_for
from .specs import Json


@dataclass
class Scene:
    """A running job that is about to be struck."""

    cluster: Cluster
    status: Json
    generator: random.Random
    # What the job's output_dir is on, where that can be had.
    storage: FuseMount | None = None

    def any_rank(self) -> int:
        return self.generator.randrange(len(self.status["ranks"]))

    def any_node(self) -> str:
        return self.generator.choice(self.nodes())

    def nodes(self) -> list[str]:
        return sorted(set(nodes(self.status)))

    def ranks_on(self, node: str) -> list[int]:
        return [rank for rank, its in enumerate(nodes(self.status)) if its == node]

    def run_freely(self) -> None:
        """So that a signal lands anywhere in a step, and no pacing slows the recovery."""
        self.cluster.faults.release()
        time.sleep(self.generator.uniform(0, 0.02))


@dataclass
class Blow:
    """What was done, and what must come of it."""

    # None: no incident.
    cause: str | None
    culprit: int = -1
    # The ranks whose live state is gone. None: those of whichever node the job leaves.
    lost: list[int] | None = field(default_factory=list)
    # Puts the cluster right once the job has recovered.
    repair: Callable[[], None] = lambda: None
    incidents: int = 1
    # Every node was lost, and the job must go on from this step.
    from_checkpoint: int | None = None
    # The job must go on with fewer ranks, or from a verified checkpoint.
    shrinks: bool = False
    goes_back: bool = False


def replica_survives(status: Json, lost: list[int]) -> bool:
    """Whether each lost rank's state is also held by a rank that is left."""
    layout = status["parallel"]
    context = layout["context"]
    shards = (layout.get("zero_group") or layout["data"]) * context if layout["zero"] else 1
    period = math.lcm(shards, layout["expert"])
    shares = [(rank["stage"], rank["tp"], (rank["dp"] * context + rank["cp"]) % period) for rank in status["ranks"]]
    return {share for rank, share in enumerate(shares) if rank not in lost} == set(shares)


def newest_whole_step(status: Json) -> int:
    """Of the sets of shards on the storage that are whole, committed or not."""
    steps = [0]
    for folder in Path(status["output_dir"]).glob("checkpoints/step-*"):
        described = len(list(folder.glob("*.description")))
        if described == len(status["ranks"]) or (folder / "manifest.json").exists():
            steps.append(int(folder.name.split("-")[1]))
    return max(steps)


def kill_engine(scene: Scene) -> Blow:
    rank = scene.any_rank()
    scene.run_freely()
    os.kill(pids(scene.status)[rank], signal.SIGKILL)
    return Blow("engine_killed", rank, [rank])


def fail_engine_at(point: str, action: str, cause: str, scene: Scene) -> Blow:
    rank = scene.any_rank()
    scene.run_freely()
    scene.cluster.faults.strike(pids(scene.status)[rank], point, action)
    return Blow(cause, -1 if cause == "collective_failed" else rank, [] if action == "return" else [rank])


def kill_engine_ahead_of_a_peer(scene: Scene) -> Blow:
    """The peer stalls inside the all-reduce, and wakes to find its sockets closed in the middle of a collective."""
    faults, engines = scene.cluster.faults, pids(scene.status)
    rank, peer = scene.generator.sample(range(len(engines)), 2)
    scene.run_freely()
    faults.stop_at(engines[peer], "reduction")
    time.sleep(0.05)
    os.kill(engines[peer], signal.SIGCONT)
    time.sleep(scene.generator.uniform(0, 0.002))
    faults.freeze(engines[peer])
    time.sleep(0.05)
    os.kill(engines[rank], signal.SIGKILL)
    time.sleep(scene.generator.uniform(0, 0.03))
    faults.thaw()
    return Blow("engine_killed", rank, [rank])


def freeze_engine(scene: Scene) -> Blow:
    rank = scene.any_rank()
    scene.run_freely()
    scene.cluster.faults.freeze(pids(scene.status)[rank])
    return Blow("hang", rank, [rank], scene.cluster.faults.thaw)


def node_blow(scene: Scene, cause: str, node: str, repair: Callable[[], None]) -> Blow:
    return Blow(cause, scene.ranks_on(node)[0], scene.ranks_on(node), repair)


def kill_worker(point: str | None, scene: Scene) -> Blow:
    cluster, node = scene.cluster, scene.any_node()
    scene.run_freely()
    if point:
        cluster.faults.strike(cluster.pid(node), point, "kill")
        cluster.exit_status(node)
    else:
        cluster.kill(node)
    return node_blow(scene, "node_lost", node, partial(cluster.start_workers, node))


def freeze_node(scene: Scene) -> Blow:
    cluster, node = scene.cluster, scene.any_node()
    scene.run_freely()
    cluster.faults.freeze(cluster.pid(node), *cluster.engines(node))
    return node_blow(scene, "node_silent", node, cluster.faults.thaw)


def break_transfer(scene: Scene) -> Blow:
    scene.cluster.faults.strike(scene.cluster.pid(scene.any_node()), "snapshot_send", "return")
    return Blow(None)


def kill_coordinator(scene: Scene) -> Blow:
    scene.cluster.kill(COORDINATOR)
    time.sleep(scene.generator.uniform(0, 0.2))
    scene.cluster.start_coordinator()
    return Blow(None)


def kill_engine_and_coordinator(scene: Scene) -> Blow:
    """The coordinator dies before, during or after the recovery."""
    blow = kill_engine(scene)
    scene.cluster.faults.pace(scene.cluster.engines)
    time.sleep(scene.generator.uniform(0, 0.06))
    kill_coordinator(scene)
    return blow


def unplug_node(scene: Scene) -> Blow:
    network, node = scene.cluster.network, scene.any_node()
    assert network
    network.unplug(node)
    return node_blow(scene, "node_silent", node, network.heal)


def cut_link(scene: Scene) -> Blow:
    network = scene.cluster.network
    assert network
    network.cut(*scene.generator.sample(scene.nodes(), 2))
    return Blow("broken_link", lost=None, repair=network.heal)


def kill_coordinator_past_a_checkpoint(scene: Scene) -> Blow:
    scene.cluster.kill(COORDINATOR)
    before = newest_whole_step(scene.status)
    scene.cluster.faults.pace(scene.cluster.engines, slowest=0.02)
    wait_for("a checkpoint", lambda: newest_whole_step(scene.status) > before)
    scene.cluster.start_coordinator()
    return Blow(None)


def kill_every_worker(scene: Scene) -> Blow:
    cluster = scene.cluster
    names = [node["name"] for node in cluster.muster("nodes")]
    scene.run_freely()
    cluster.kill(*names)
    # So that no rank is placed on a node whose loss has yet to be noticed.
    wait_for("the losses", lambda: len(cluster.muster("status", scene.status["id"])["ranks"]) == 0)
    whole = newest_whole_step(scene.status)
    cluster.start_workers(*names)
    return Blow("node_lost", incidents=len(scene.nodes()), from_checkpoint=whole)


def start_rival(scene: Scene) -> Blow:
    cluster = scene.cluster
    link = cluster.folder / "link"
    link.unlink(missing_ok=True)
    link.symlink_to(scene.status["output_dir"])
    rival = Job(
        cluster.muster, cluster.muster("submit", cluster.folder / "job.json", "--set", f"output_dir={link}")["id"]
    )
    assert scene.status["id"] in rival.until_state("FAILED")["reason"]
    return Blow(None)


def add_data_and_kill_engine(scene: Scene) -> Blow:
    (scene.cluster.folder / f"train-{scene.status['step']}.txt").write_text("A file that the run did not begin with.\n")
    return kill_engine(scene)


def lose_mount(scene: Scene) -> Blow:
    assert scene.storage
    pid = scene.cluster.pid(scene.any_node())
    hide(scene.storage.folder, pid)
    time.sleep(scene.generator.uniform(0, 0.8))
    reveal(scene.storage.folder, pid)
    return Blow(None)


def kill_worker_before_spares_have_the_mount(scene: Scene) -> Blow:
    assert scene.storage
    spares = [node["pid"] for node in scene.cluster.muster("nodes") if node["name"] not in scene.nodes()]
    for pid in spares:
        hide(scene.storage.folder, pid)
    blow = kill_worker(None, scene)
    scene.cluster.faults.pace(scene.cluster.engines)
    time.sleep(scene.generator.uniform(0, 0.3))
    for pid in spares:
        reveal(scene.storage.folder, pid)
    return blow


def hang_storage(scene: Scene) -> Blow:
    assert scene.storage
    scene.storage.freeze()
    time.sleep(scene.generator.uniform(0, 3))
    return Blow(None, repair=scene.storage.thaw)


def kill_engine_while_storage_hangs(scene: Scene) -> Blow:
    assert scene.storage
    scene.storage.freeze()
    time.sleep(scene.generator.uniform(0, 0.5))
    blow = kill_engine(scene)
    scene.cluster.faults.pace(scene.cluster.engines)
    blow.repair = scene.storage.thaw
    return blow


def kill_worker_with_no_spare(scene: Scene) -> Blow:
    cluster = scene.cluster
    names = [node["name"] for node in cluster.muster("nodes")]
    for name in names:
        cluster.muster("cordon", name)
    blow = kill_worker(None, scene)
    restart = blow.repair

    def repair() -> None:
        job = Job(cluster.muster, scene.status["id"])
        job.until_step(job.status()["step"] + 3)
        restart()
        for name in names:
            cluster.muster("uncordon", name)
        job.until(
            "its full size", lambda now: now["state"] == "RUNNING" and now["parallel"] == scene.status["parallel"]
        )

    return replace(blow, repair=repair, shrinks=True)


def corrupt(point: str, scene: Scene) -> Blow:
    cluster, rank = scene.cluster, scene.any_rank()
    node = nodes(scene.status)[rank]
    # A real selftest would take the cores for a quarter of a minute.
    cluster.faults.plant(cluster.pid(node), "selftest", "return")
    scene.run_freely()
    cluster.faults.strike(pids(scene.status)[rank], point, "return")
    return Blow("corruption", rank, scene.ranks_on(node), lambda: cluster.muster("drain", node, "--undo"))


def compute_wrongly(point: str, scene: Scene) -> Blow:
    return replace(corrupt(point, scene), goes_back=True)


def damage_transfer(scene: Scene) -> Blow:
    scene.cluster.faults.strike(scene.cluster.pid(scene.any_node()), "snapshot_transit", "return")
    return Blow(None)


def is_elastic(spec: Json) -> bool:
    return "min_data" in spec["parallel"]


def is_rigid(spec: Json) -> bool:
    """An elastic job would shrink for a moment, at a time that no check can foresee."""
    return not is_elastic(spec)


@dataclass(frozen=True)
class Kind:
    name: str
    # Those that take a timeout to notice are rarer.
    weight: float
    strike: Callable[[Scene], Blow]
    needs_network: bool = False
    least_nodes: int = 1
    needs_mounts: bool = False
    suits: Callable[[Json], bool] = lambda _: True


PROCESS_KINDS = (
    Kind("engine killed", 22, kill_engine),
    Kind("engine killed in the all-reduce", 10, partial(fail_engine_at, "reduction", "kill", "engine_killed")),
    Kind("engine killed in the update", 10, partial(fail_engine_at, "update", "kill", "engine_killed")),
    Kind("engine killed in a snapshot", 7, partial(fail_engine_at, "snapshot_copy", "kill", "engine_killed")),
    Kind("engine killed ahead of a peer", 7, kill_engine_ahead_of_a_peer),
    Kind("engine error", 7, partial(fail_engine_at, "step", "return", "engine_error")),
    Kind("all-reduce missed", 4, partial(fail_engine_at, "update", "return", "collective_failed")),
    Kind("engine hung", 2, partial(fail_engine_at, "gradient", "hang", "hang")),
    Kind("engine frozen", 2, freeze_engine),
    Kind("worker killed", 7, partial(kill_worker, None)),
    Kind("worker killed sending a snapshot", 3, partial(kill_worker, "snapshot_send")),
    Kind("worker killed receiving a snapshot", 3, partial(kill_worker, "snapshot_receive"), least_nodes=2),
    Kind("worker killed writing a shard", 2, partial(kill_worker, "shard_write")),
    Kind("node frozen", 2, freeze_node),
    Kind("snapshot transfer broken", 3, break_transfer),
    Kind("coordinator killed", 7, kill_coordinator),
    Kind("engine and coordinator killed", 4, kill_engine_and_coordinator),
    Kind("node unplugged", 2, unplug_node, needs_network=True),
    Kind("link cut", 2, cut_link, needs_network=True, least_nodes=2),
)
STORAGE_KINDS = (
    Kind("coordinator killed past a checkpoint", 2, kill_coordinator_past_a_checkpoint),
    Kind("every worker killed", 2, kill_every_worker, least_nodes=2, suits=is_rigid),
    Kind("rival job", 2, start_rival),
    Kind("data added, engine killed", 3, add_data_and_kill_engine),
    Kind("mount lost", 3, lose_mount, needs_mounts=True),
    Kind(
        "worker killed, spares' mount late",
        3,
        kill_worker_before_spares_have_the_mount,
        needs_mounts=True,
        suits=is_rigid,
    ),
    Kind("storage hung", 1, hang_storage, needs_mounts=True),
    Kind("storage hung, engine killed", 2, kill_engine_while_storage_hangs, needs_mounts=True),
)
SILENT_KINDS = (
    Kind("worker killed, no spare", 60, kill_worker_with_no_spare, least_nodes=2, suits=is_elastic),
    Kind("bit flipped in a weight", 3, partial(corrupt, "weight")),
    Kind("bit flipped in a first moment", 3, partial(corrupt, "first_moment")),
    Kind("bit flipped in a second moment", 3, partial(corrupt, "second_moment")),
    Kind("bit flipped in a weight's copy", 3, partial(corrupt, "compute_weight")),
    Kind("bit flipped in a frozen weight", 30, partial(corrupt, "frozen_weight"), suits=lambda spec: "lora" in spec),
    Kind("bit flipped in a snapshot's transfer", 2, damage_transfer, least_nodes=2),
    Kind("gradients erratic", 4, partial(compute_wrongly, "erratic_gradients")),
    # It takes three data ranks to name one that is always wrong in the same way.
    Kind(
        "gradients steadily wrong",
        20,
        partial(compute_wrongly, "wrong_gradients"),
        suits=lambda spec: spec["parallel"].get("data", 1) > 2,
    ),
)
KINDS = PROCESS_KINDS + STORAGE_KINDS + SILENT_KINDS
