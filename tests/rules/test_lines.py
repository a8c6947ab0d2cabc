"""A finding points at the line that the user would edit, however the fault came about."""

import pytest
from programs import lines
from verdicts import alarms, assert_names, marked_line

BY_GROUPS = """
    names = [f"patient {row // SIZE}" for row in range(240)]
    groups = ORDER(set(names))
    kept = set(groups[: len(groups) * 3 // 4])
    rows = [row for row, name in enumerate(names) if name in kept]
    dataset = DATASET
"""


@pytest.mark.parametrize(
    ("order", "dataset", "size"),
    [
        ("list", "Subset(TensorDataset(X, Y), rows)", 5),
        ("list", "TensorDataset(X[rows], Y[rows])", 3),
        ("sorted", "Subset(TensorDataset(X, Y), rows)", 5),
    ],
)
def test_a_split_in_the_order_of_a_set_of_groups(observe, order, dataset, size):
    result = observe(dataset=BY_GROUPS.replace("ORDER", order).replace("DATASET", dataset).replace("SIZE", str(size)))
    assert alarms(result) == ["split-mismatch"] * (order == "list")


def test_the_backward_pass_of_an_inner_optimizer(observe):
    net = """
        class Centred(nn.Module):
            def __init__(self):
                super().__init__()
                self.centre = nn.Parameter(torch.zeros(6))
                self.optimizer = torch.optim.SGD([self.centre], 0.1)
            def forward(self, x):
                self.optimizer.zero_grad()
                (x - self.centre).square().mean().backward()
                self.optimizer.step()
                return x - self.centre
        net = nn.Sequential(Centred(), nn.Linear(6, 3))
    """
    result = observe(net=net, optimizer="optimizer = torch.optim.SGD(net[1].parameters(), 0.1)")
    assert_names(result, "unsynced-gradients", "(x - self.centre).square()")


FROZEN = "net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))\nnet[0].requires_grad_(False)"


def test_the_statement_that_unfreezes_behind_ddps_back(observe):
    epoch = """
        sampler.set_epoch(epoch)
        for weight in net[0].parameters():
            weight.requires_grad = epoch == 1
    """
    assert_names(observe(net=FROZEN, epoch=epoch), "unsynced-gradients", "weight.requires_grad = epoch")


def test_the_statement_that_unfreezes_on_one_side(prove):
    epoch = "sampler.set_epoch(epoch)\nif epoch == world:\n    net[0].requires_grad_(True)"
    assert_names(prove(net=FROZEN, epoch=epoch), "mode-mismatch", "requires_grad_(True)")


LOGGING = """
    import lightning, torch
    from torch.utils.data import DataLoader

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, x):
            return self.layer(x).square().mean()
        def validation_step(self, x):
            self.log("size", self.layer(x).abs().mean())
        def test_step(self, x):
            self.log("final", self.layer(x).abs().mean())
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    torch.manual_seed(0)
    n = int(__import__("os").environ["WORLD_SIZE"])
    trainer = lightning.Trainer(accelerator="cpu", devices=n, max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Model(), DataLoader(torch.randn(32, 4), 8 // n, shuffle=True), DataLoader(torch.randn(16, 4), 4))
    trainer.test(trainer.lightning_module, DataLoader(torch.randn(24, 4), 4))
"""


def test_the_call_of_log_and_not_of_fit(check_script):
    marked = [marked_line(finding).split(",")[0].strip() for finding in check_script(lines(LOGGING)).findings]
    assert sorted(marked) == ['self.log("final"', 'self.log("size"']
