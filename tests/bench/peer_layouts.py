"""How PyTorch trains a workload on one rank or two. No gradient is reduced before the last micro-batch."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh

from muster.peers import models
from muster.peers.models import Model, make_layers, make_optimizer, mean_loss
from muster.peers.shape import LEARNING_RATE

from .peer_model import multiply_in_onednn
from .workload import Workload

RANKS = 2
CLIP_NORM = 1.0
DDP_OPTIONS: dict[str, Any] = {"gradient_as_bucket_view": True, "broadcast_buffers": False}


@dataclass
class Training:
    # What this rank updates.
    model: nn.Module
    # From the tokens and labels of a global batch to clipped gradients. It returns their norm before that.
    add_gradients: Callable[[Tensor, Tensor], Tensor]
    muon: bool = False

    def optimizers(self) -> list[torch.optim.Optimizer]:
        if not self.muon:
            return [make_optimizer(self.model)]
        blocks = self.model.get_submodule("layers")[1:-2]  # type: ignore[index]
        matrices = {id(weight): weight for weight in blocks.parameters() if weight.dim() == 2}
        others = nn.ParameterList(weight for weight in self.model.parameters() if id(weight) not in matrices)
        muon = torch.optim.Muon(matrices.values(), lr=LEARNING_RATE, adjust_lr_fn="match_rms_adamw")
        return [muon, make_optimizer(others)]


type Reducing = Callable[[bool], contextlib.AbstractContextManager[object]]


def accumulate(
    loss_of: Callable[[Tensor, Tensor], Tensor],
    workload: Workload,
    tokens: Tensor,
    labels: Tensor,
    reducing: Reducing = lambda _: contextlib.nullcontext(),
) -> None:
    """`reducing` surrounds each micro-batch, and is told whether it is the last."""
    count = len(tokens) // workload.micro_batch
    for index, micro_batch in enumerate(zip(tokens.chunk(count), labels.chunk(count), strict=True)):
        with reducing(index == count - 1):
            (loss_of(*micro_batch) / count).backward()


def clip_across_ranks(split: Iterable[nn.Parameter], replicated: Iterable[nn.Parameter] = ()) -> Tensor:
    """On the local shards, with one reduction."""

    def local(weights: Iterable[Any]) -> list[Tensor]:
        return [weight.grad.to_local() if hasattr(weight.grad, "to_local") else weight.grad for weight in weights]

    shards, copies = local(split), local(replicated)
    squares = nn.utils.get_total_norm(shards) ** 2
    distributed.all_reduce(squares)
    norm = (squares + nn.utils.get_total_norm(copies) ** 2).sqrt()
    torch._foreach_mul_(shards + copies, (CLIP_NORM / norm).clamp(max=1))
    return norm


def one_rank(workload: Workload, compiled: bool = False, onednn: bool = False, muon: bool = False) -> Training:
    model = Model(workload, from_transformers=workload.family == "hy_v3")
    if onednn:
        multiply_in_onednn(model)
    if compiled:
        model.compile()

    def add_gradients(tokens: Tensor, labels: Tensor) -> Tensor:
        accumulate(model, workload, tokens, labels)
        return nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)

    return Training(model, add_gradients, muon)


def replicated(
    workload: Workload, parallel: nn.parallel.DistributedDataParallel, own: Callable[[Tensor], Tensor]
) -> Training:
    """`own` gives this rank's share of a global batch."""

    def reducing(last: bool) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if last else parallel.no_sync()

    def add_gradients(tokens: Tensor, labels: Tensor) -> Tensor:
        accumulate(parallel, workload, own(tokens), own(labels), reducing)
        return nn.utils.clip_grad_norm_(parallel.parameters(), CLIP_NORM)

    return Training(parallel.module, add_gradients)


def ddp(workload: Workload, compiled: bool = False) -> Training:
    parallel = nn.parallel.DistributedDataParallel(Model(workload), **DDP_OPTIONS)
    if compiled:
        parallel.compile()
    return replicated(workload, parallel, lambda rows: rows.chunk(RANKS)[distributed.get_rank()])


def context(workload: Workload) -> Training:
    """PyTorch's `context_parallel` has no attention for CPUs, so this does as it does: a rank has an early quarter of
    each row and a late one, and gathers the keys and values."""
    from torch.distributed._functional_collectives import all_gather_tensor_autograd

    group = init_device_mesh("cpu", (RANKS,))
    quarters = torch.arange(workload.seq_len).chunk(4)
    places = [torch.cat([quarters[rank], quarters[3 - rank]]) for rank in range(RANKS)]
    own, in_order = places[distributed.get_rank()], torch.cat(places).argsort()
    masks = [torch.zeros(len(part), int(part[-1]) + 1) for part in own.chunk(2)]
    for part, mask in zip(own.chunk(2), masks, strict=True):
        mask.masked_fill_(torch.arange(mask.size(1)) > part[:, None], -torch.inf)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        gathered = all_gather_tensor_autograd(torch.stack([k, v]).movedim(2, 0).contiguous(), 0, group)
        k, v = gathered[in_order].permute(1, 2, 3, 0, 4)
        parts = [
            nn.functional.scaled_dot_product_attention(asking, k[:, :, : mask.size(1)], v[:, :, : mask.size(1)], mask)
            for asking, mask in zip(q.transpose(1, 2).chunk(2, 2), masks, strict=True)
        ]
        return torch.cat(parts, 2).transpose(1, 2).flatten(2)

    models.attend = attend
    model = Model(workload)
    for block in model.layers[1:-2]:
        block.cos, block.sin = block.cos[own], block.sin[own]
    return replicated(workload, nn.parallel.DistributedDataParallel(model, **DDP_OPTIONS), lambda rows: rows[:, own])


def fsdp(workload: Workload, keep_gathered: bool = False) -> Training:
    from torch.distributed.fsdp import fully_shard

    rank, mesh = distributed.get_rank(), init_device_mesh("cpu", (RANKS,))
    model: Any = Model(workload)
    for block in model.layers[1:-2]:
        fully_shard(block, mesh=mesh, reshard_after_forward=not keep_gathered)
    # The root keeps the embedding and the head gathered from forward to backward.
    fully_shard(model, mesh=mesh)

    def reducing(last: bool) -> contextlib.AbstractContextManager[object]:
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last or not keep_gathered)
        return contextlib.nullcontext()

    def add_gradients(tokens: Tensor, labels: Tensor) -> Tensor:
        accumulate(model, workload, tokens.chunk(RANKS)[rank], labels.chunk(RANKS)[rank], reducing)
        return clip_across_ranks(model.parameters())

    return Training(model, add_gradients)


def pipeline(workload: Workload) -> Training:
    """Two stages, cut where their arithmetic is most even."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, layers = distributed.get_rank(), make_layers(workload)
    first_blocks = min(round(workload.token_flops / 2 / workload.block_flops(0)), workload.layers)
    model = layers[: 1 + first_blocks] if rank == 0 else layers[1 + first_blocks :]
    stage = PipelineStage(model, rank, RANKS, torch.device("cpu"))
    schedule = Schedule1F1B(stage, workload.global_batch // workload.micro_batch, loss_fn=mean_loss)

    def add_gradients(tokens: Tensor, labels: Tensor) -> Tensor:
        if rank == 0:
            schedule.step(tokens)
        else:
            schedule.step(target=labels, return_outputs=False)
        return clip_across_ranks(model.parameters())

    return Training(model, add_gradients)


def tensor(workload: Workload) -> Training:
    """The embedding, the head and the loss are split by vocabulary, as Muster's are."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

    mesh = init_device_mesh("cpu", (RANKS,))
    model = Model(workload)
    embedding, *blocks, _, head = model.layers
    parallelize_module(embedding, mesh, RowwiseParallel(input_layouts=Replicate()))
    for block in blocks:
        columns = {name: ColwiseParallel() for name in ("qkv", "mlp.gate_up")}
        parallelize_module(block, mesh, {**columns, "out": RowwiseParallel(), "mlp.down": RowwiseParallel()})
    parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    norms = [weight for weight in model.parameters() if weight.dim() == 1]

    def add_gradients(tokens: Tensor, labels: Tensor) -> Tensor:
        with loss_parallel():
            accumulate(model, workload, tokens, labels)
        # DTensor leaves this gradient whole on each rank, where the norm would count it twice.
        table = embedding.weight
        table.grad = table.grad.redistribute(placements=table.placements)
        return clip_across_ranks(matrices, norms)

    return Training(model, add_gradients)
