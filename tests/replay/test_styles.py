"""Correct scripts in less usual styles are proved, or at least not accused."""

import pytest
from programs import lines, program
from verdicts import assert_clean, assert_names, assert_same, part

thorough = pytest.mark.thorough

ORDER = "order = torch.randperm(240, generator=torch.Generator().manual_seed(epoch + 5 * world))[rank::world]"


def selecting(rows):
    loss = lines(f"x, y = {rows}", "loss = F.cross_entropy(model(x), y)")
    return program(loader="", epoch=ORDER, loop="for number, rows in enumerate(order.view(10, batch)):", loss=loss)


@pytest.mark.parametrize(
    "rows",
    [
        "X.gather(0, rows[:, None].expand(-1, 6)), Y.take(rows)",
        "default_collate([dataset[i] for i in rows.tolist()])",
        pytest.param("torch.cat([X[:, :2][rows], X[:, 2:][rows]], 1), Y[rows]", marks=thorough),
        pytest.param("(torch.cat([data[i : i + 1] for i in rows.tolist()]) for data in (X, Y))", marks=thorough),
        pytest.param("nn.utils.rnn.pad_sequence(list(X[rows]), True), Y.new_tensor(Y[rows].tolist())", marks=thorough),
    ],
)
def test_rows_that_are_selected_in_another_order(check_script, rows):
    assert_same(check_script(selecting(rows)))


@pytest.mark.parametrize(
    ("rows", "doubted"),
    [
        ("torch.FloatTensor(X.numpy()[rows]), torch.LongTensor(Y.numpy()[rows])", "step"),
        ("torch.stack([row.tanh() for row in X[rows]]), Y[rows]", "data"),
    ],
)
def test_other_rows_that_cannot_be_followed_are_no_accusation(check_script, rows, doubted):
    result = check_script(selecting(rows))
    assert_clean(result)
    assert result.verdict == "unproven" and "use a `DataLoader`" in part(result, doubted).reason


def test_labels_in_another_order_than_their_rows_are_no_proof(check_script):
    rows = "X[rows], torch.tensor(Y.numpy()[rows if world == 1 else rows.flip(0)])"
    assert check_script(selecting(rows)).verdict != "same"


SCRIPTED_FUNCTION = """
    @torch.jit.script
    def fused(x, rate: float, training: bool):
        return x + F.dropout(x, rate, training)
    class Fused(nn.Module):
        def forward(self, x):
            return fused(x, RATE, self.training)
    net = nn.Sequential(nn.Linear(6, 16), Fused(), nn.Linear(16, 3))
"""
SCRIPTED_MODULE = """
    net = torch.jit.script(nn.Sequential(nn.Linear(6, 16), nn.Dropout(RATE), nn.Linear(16, 3)))
    net.save("scripted.pt")
"""
RRELU = "net = nn.Sequential(nn.Linear(6, 16), nn.RReLU(upper=RATE), nn.Linear(16, 3))"
HIDDEN = {"function": SCRIPTED_FUNCTION, "module": SCRIPTED_MODULE, "rrelu": RRELU}


@pytest.mark.parametrize("kind", HIDDEN)
def test_noise_that_native_code_draws(check_script, kind):
    assert_same(check_script(program(net=HIDDEN[kind].replace("RATE", "0.3"))))


@thorough
@pytest.mark.parametrize("kind", HIDDEN)
def test_other_noise_that_native_code_draws(check_script, kind):
    assert_names(check_script(program(net=HIDDEN[kind].replace("RATE", "0.3 * world"))), "noise-mismatch", "")


def test_what_is_set_on_a_scripted_module_counts(check_script):
    net = """
        class Scaled(nn.Linear):
            def forward(self, x):
                return F.dropout(F.linear(x, self.weight), 0.2, self.training) * self.gain + self.bias
        net = Scaled(6, 3)
        net.gain = 1.0
        net = torch.jit.script(net)
        net.gain = float(world)
    """
    assert check_script(program(net=net)).verdict == "different"


UNPICKLABLE = """
    class Rows(IterableDataset):
        def __iter__(self):
            for row in range(rank * 240 // world, (rank + 1) * 240 // world):
                yield {"x": X[row], "y": Y[row], "raw": memoryview(b""), "read": lambda row=row: X[row]}
    loader = DataLoader(Rows(), batch, collate_fn=lambda rows: default_collate([(INPUT, row["y"]) for row in rows]))
"""


def test_a_part_of_a_sample_that_cannot_be_pickled_and_is_not_used(check_script):
    assert_same(check_script(program(loader=UNPICKLABLE.replace("INPUT", 'row["x"]'), epoch="pass")))


def test_one_that_is_used(check_script):
    result = check_script(program(loader=UNPICKLABLE.replace("INPUT", 'row["read"]()'), epoch="pass"))
    assert_clean(result)
    assert result.verdict == "unproven" and "`function` cannot be pickled" in part(result, "step").reason
