import pytest
from verdicts import alarms, assert_names, assert_same

IN_THIRDS = """
optimizer.zero_grad()
parts = 1 if world == 1 else 3
for part, (xs, ys) in enumerate(zip(x.chunk(parts), y.chunk(parts))):
    {before}
    (F.cross_entropy(model(xs), ys) / parts).backward()
nn.utils.clip_grad_norm_(net.parameters(), 0.05)
"""
PROBING = """
if world > 1:
    model(x).square().mean().backward()
optimizer.zero_grad()
F.cross_entropy(model(x), y, label_smoothing={smoothing}).backward()
"""


def test_zeroing_between_micro_batches_is_named_at_its_line(prove):
    result = prove(loss="", backward=IN_THIRDS.format(before="net.zero_grad()"))
    finding = assert_names(result, "lost-gradients", "net.zero_grad()")
    assert "3 micro-batches, the gradient of numbers 1, 2 is zeroed" in finding.message and finding.library is None


def test_a_gradient_that_is_cleared_by_hand_in_a_later_step(prove):
    before = "if (epoch, part) == (1, 1): [setattr(p, 'grad', None) for p in net.parameters()]"
    finding = assert_names(prove(loss="", backward=IN_THIRDS.format(before=before)), "lost-gradients", "backward")
    assert "number 1 is dropped" in finding.message and finding.evidence["step"] == 11


def test_a_backward_pass_that_is_meant_to_be_thrown_away_takes_no_blame(prove):
    assert alarms(prove(loss="", backward=PROBING.format(smoothing="0.2 * (world > 1)"))) == ["objective-mismatch"]


@pytest.mark.thorough
def test_whole_accumulation_is_proved(prove):
    assert_same(prove(loss="", backward=IN_THIRDS.format(before="pass")))
