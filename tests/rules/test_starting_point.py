from programs import PARTS, lines
from verdicts import assert_clean, assert_names

NET = PARTS["net"]
LOAD = """
model = DDP(net) if world > 1 else net
{}.load_state_dict({{"0.weight": torch.rand(16, 6, generator=source) * 0.8 - 0.4}}, strict=False)
"""
TIED = "net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))\nnet[1].weight = net[0].weight"


def test_processes_that_never_form_a_group(observe):
    assert_names(observe(group="", wrap="model = net"), "not-distributed", "optimizer.step()")


def test_a_checkpoint_that_only_one_side_loads(observe):
    assert (
        "1 key fitted nothing"
        in assert_names(observe(wrap=LOAD.format("model")), "init-mismatch", "load_state").evidence["candidate"]
    )
    assert_clean(observe(wrap=LOAD.format("net")))


def test_another_initial_scale_but_not_another_draw(observe):
    assert_names(observe(net=lines(NET, "net[0].weight.data *= world**2")), "init-mismatch", "nn.Sequential")
    assert_clean(observe(seed="torch.manual_seed(100 * world + rank)"))


def test_a_layer_that_is_replaced_after_the_optimizer_is_built(observe):
    wrap = "optimizer = torch.optim.SGD(net.parameters(), lr=0.1)\nnet[2] = nn.Linear(16, 3)\nmodel = DDP(net)"
    assert_names(observe(wrap=wrap, optimizer=""), "stale-optimizer", "SGD")


def test_frozen_and_unused_parameters_are_not_stale(observe):
    net = lines(NET, "net[0].requires_grad_(False)\nnet.spare = nn.Parameter(torch.ones(2))")
    assert_clean(observe(net=net, wrap="model = DDP(net, find_unused_parameters=True)"))


def test_weights_that_lose_their_tie(observe):
    untie = "if world > 1:\n    net[1].weight = nn.Parameter(net[0].weight.detach().clone())"
    assert_names(observe(net=lines(TIED, untie)), "untied-weights", "net[1].weight")
    assert_clean(observe(net=TIED))


def test_small_steps_are_lost_in_bfloat16_weights_but_not_under_autocast(observe):
    optimizer = "optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)"
    loss = "loss = F.cross_entropy(model(x.bfloat16()).float(), y)"
    assert_names(observe(net=NET + ".bfloat16()", optimizer=optimizer, loss=loss), "lost-updates", "Adam")
    assert_clean(observe(optimizer=optimizer, loss=f"with torch.autocast('cpu'):\n    {PARTS['loss']}"))
