import torch
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm

device = torch_xla.device()
weight = torch.ones(2, device=device, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
for step in (lambda: (optimizer.step(), torch_xla.sync()), lambda: xm.optimizer_step(optimizer, barrier=True)):
    weight.square().sum().backward()
    step()
    assert not any(torch_xla._XLAC._check_tensor_need_materialization([weight]))

state = xm.get_rng_state()
with xm.fork_rng():
    torch_xla.manual_seed(state + 1)
assert xm.get_rng_state() == state

torch_xla.backends.set_mat_mul_precision("highest")
assert torch_xla.backends.get_mat_mul_precision() == "highest"
