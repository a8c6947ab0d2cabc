"""Small training programs, built from parts by a seed, with one injected fault or none."""

import random
from dataclasses import dataclass

from programs import AVERAGE_BY_HAND, BROADCAST_BY_HAND, lines, program

MODELS = [
    "nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)",
    "nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 3)",
    "nn.Linear(6, 12), nn.Unflatten(1, (2, 6)), nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 3)",
    "nn.Linear(6, 24), nn.Unflatten(1, (3, 8)), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), "
    "nn.Flatten(), nn.Linear(24, 3)",
]
# Each gives one number for each sample.
LOSSES = [
    'F.cross_entropy(out, ys, reduction="none")',
    "(out - F.one_hot(ys, 3)).square().mean(1)",
    'F.cross_entropy(out + 0.3 * torch.randn_like(out), ys, reduction="none", label_smoothing=0.1)',
]
OPTIMIZERS = ["SGD({}, lr=0.1)", "SGD({}, lr=0.05, momentum=0.9)", "AdamW({}, lr=0.01)", "RMSprop({}, lr=0.003)"]
# The code that each fault should get.
FAULTS = {
    "scale": "gradient-scale",
    "weighting": "loss-weighting",
    "batch norm": "batch-coupling",
    "unsynced": "unsynced-gradients",
    "early clip": "clip-before-sync",
    "layer": "step-mismatch",
    "optimizer": "optimizer-mismatch",
}


@dataclass
class Generated:
    source: str
    processes: int
    code: str | None


def generate(seed, faulty):
    choose = random.Random(seed).choice
    processes, by_hand, parts = choose([2, 3, 4]), choose([False, True]), choose([1, 2])
    layers, loss, optimizer, clips = choose(MODELS), choose(LOSSES), choose(OPTIMIZERS), choose([False, True])
    reference_parts, fault = choose([1, 2, 4]), choose(list(FAULTS)) if faulty else None
    by_hand = by_hand or fault == "early clip"
    if fault == "batch norm":
        # Where both sides normalise over equally many samples, batch norm is no fault.
        reference_parts = 1 if reference_parts == processes * parts else reference_parts
        layers = layers.replace("), ", "), nn.BatchNorm1d(net_width), ", 1).replace("net_width", layers[13:15])
    net = f"net = nn.Sequential({layers})"
    if fault == "layer":
        net += "\nif world > 1:\n    net[0].weight.register_hook(lambda gradient: gradient * 1.01)"
    share = "weights.sum() * parts" if fault == "weighting" else "total / world"
    backward = f"""
    optimizer.zero_grad()
    parts = {parts} if world > 1 else {reference_parts}
    total = (1.0 + y).sum()
    dist.all_reduce(total)
    for xs, ys in zip(x.chunk(parts), y.chunk(parts)):
        out, weights = {"net" if fault == "unsynced" else "model"}(xs), 1.0 + ys
        loss = (weights * {loss}).sum() / ({share})
        (loss{" / world" * (fault == "scale")}).backward()
    """
    reduce = AVERAGE_BY_HAND if by_hand and fault != "unsynced" else ""
    clip = "nn.utils.clip_grad_norm_(net.parameters(), 0.1)" * (clips or fault == "early clip")
    settings = "model.parameters()" + ", weight_decay=0.1 * world" * (fault == "optimizer")
    source = program(
        net=net,
        wrap=BROADCAST_BY_HAND if by_hand else "model = DDP(net)",
        optimizer=f"optimizer = torch.optim.{optimizer.format(settings)}",
        loss="",
        backward=backward,
        step=lines(*((clip, reduce) if fault == "early clip" else (reduce, clip)), "optimizer.step()"),
    )
    return Generated(source, processes, FAULTS.get(fault))
