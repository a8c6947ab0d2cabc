"""Draws that are seen to belong to the samples get the same numbers at any number of processes."""

import math

SCRIPT = """
    import json, torch, torch.distributed as dist, torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    world = dist.get_world_size()
    signal = torch.linspace(0.1, 0.9, 10)

    def diffusion(net, x):
        times, noise = torch.randint(10, (len(x),)), torch.randn(x.shape)
        level = signal[times].sqrt().view(-1, 1)
        return net["body"](level * x + (1 - level) * noise) + net["table"](times) - noise

    def negatives(net, x):
        others = net["table"](torch.randint(10, (len(x), 3)))
        return torch.bmm(others, net["body"](x)[:, :, None])

    def latents(net, x):
        return net["body"](torch.randn(len(x), 4)) - x

    def stochastic_depth(net, x):
        hidden = net["body"](x)
        return x + hidden * hidden.new_empty(len(x), 1).bernoulli_(0.5).div_(0.5)

    def reparametrised(net, x):
        return torch.distributions.Normal(net["body"](x), 0.5).rsample()

    def actions(net, x):
        policy = torch.distributions.Categorical(logits=net["body"](x))
        return policy.log_prob(policy.sample())

    def dropped_labels(net, x):
        labels = torch.where(torch.rand(len(x)) < 0.5, 0, x.argmax(1))
        return net["table"](labels) - x

    def time_first_with_as_many_steps_as_samples(net, x):
        return F.dropout(net["body"](x.T[:, :, None].expand(-1, -1, 4)))

    def then_a_draw_for_all(net, x):
        return net["body"](x + torch.randn(x.shape)) * torch.rand(())

    found = {}
    for form in (
        diffusion, negatives, latents, stochastic_depth, reparametrised, actions, dropped_labels,
        time_first_with_as_many_steps_as_samples, then_a_draw_for_all,
    ):
        torch.manual_seed(0)
        rows, net = torch.randn(32, 4), nn.ModuleDict({"body": nn.Linear(4, 4), "table": nn.Embedding(10, 4)})
        optimizer = torch.optim.SGD(net.parameters(), 0.02)
        found[form.__name__] = net
        for x in DataLoader(rows, 8 // world, sampler=DistributedSampler(rows)):
            optimizer.zero_grad()
            form(net, x).square().mean().backward()
            for tensor in net.parameters():
                if tensor.grad is not None:
                    dist.all_reduce(tensor.grad.div_(world))
            optimizer.step()
    found = {name: nn.utils.parameters_to_vector(net.parameters()).tolist() for name, net in found.items()}
    print("RESULT", json.dumps(found), flush=True)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_each_form_ends_with_the_weights_of_one_process(train):
    (alone,), *cured = (train(SCRIPT, n=n)[0] for n in (1, 2, 4))
    for ranks in cured:
        assert [name for name in alone if math.dist(alone[name], ranks[-1][name]) > 1e-5] == []
    (alone,), (plain, _) = (train(SCRIPT, n=n, cured=False)[0] for n in (1, 2))
    assert [name for name in alone if math.dist(alone[name], plain[name]) < 1e-3] == []
