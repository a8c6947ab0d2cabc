"""Whole checks of models that only exist as a configuration."""

import json

import pytest
from verdicts import alarms, assert_names, assert_same

from samerun._core.errors import SamerunError
from samerun._driver.checking import observing

SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
{imports}
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows = {rows}
{build}
wrapped = nn.parallel.DistributedDataParallel(model.train())
optimizer = torch.optim.{optimizer}(model.parameters(), lr=1e-3)
for x in DataLoader(rows, 4 // world, sampler=DistributedSampler(rows, shuffle=False)):
    ({loss}).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 100,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
LOADS = "model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)"
LINEAR = "model = nn.Sequential(nn.Embedding(100, 1000), nn.Linear(1000, 1000))"
SQUARES = "wrapped(x).square().mean()"


def script(build=LOADS, loss="wrapped(x, labels=x).loss", imports=None, rows=None, optimizer="SGD"):
    if imports is None:
        imports = "from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, LlamaModel"
    rows = rows or "torch.randint(1, 100, (12, 6))"
    return SCRIPT.format(imports=imports, rows=rows, build=build, loss=loss, optimizer=optimizer)


@pytest.fixture
def folder(tmp_path):
    def write(name, **changes):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(LLAMA | changes))
        return name

    return write


AS_THE_LIBRARY_WOULD = """
from transformers import AutoConfig, AutoModelForSequenceClassification
torch.default_generator.manual_seed(rank)
before = torch.get_rng_state()
model = AutoModelForCausalLM.from_pretrained("big", dtype=torch.float32)
assert torch.equal(before, torch.get_rng_state())
sums = [None] * world
dist.all_gather_object(sums, [p.sum().item() for p in model.parameters()])
assert sums[0] == sums[-1]
torch.manual_seed(0)
assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.shape == (100, 32)
assert (model.name_or_path, model.training, model.dtype) == ("big", False, torch.float32)
config = AutoConfig.from_pretrained("big", num_labels=5)
other, loading = AutoModelForSequenceClassification.from_pretrained("big", config=config, output_loading_info=True)
assert set(loading["missing_keys"]) == {"score.weight"} and other.score.weight.shape == (5, config.hidden_size)
del other
model.gradient_checkpointing_enable()
"""


def test_a_7b_configuration_is_proved_and_the_report_says_what_was_shrunk(check_script, folder):
    folder("big")
    result = check_script(script(AS_THE_LIBRARY_WOULD), shrink=True)
    assert_same(result)
    notices = " ".join(result.notices)
    assert "hidden_size 4096 to 32" in notices and "num_hidden_layers 32 to 2" in notices and "cannot show" in notices


def check_two(check_script, source, theirs, own, **settings):
    launch = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0 PYTHON train.py"
    return check_script(source, reference=f"{launch} {theirs}", candidate=f"{launch} {own}", shrink=True, **settings)


@pytest.mark.thorough
def test_another_pretrained_model_is_named(check_script, folder):
    assert_names(check_two(check_script, script(), folder("a"), folder("b")), "init-mismatch", "from_pretrained")


def test_sizes_that_shrink_alike_are_still_told_apart(check_script):
    build = "model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=16 * world))"
    finding = assert_names(check_script(script(build), shrink=True, replay=False), "model-mismatch", "LlamaConfig")
    assert finding.evidence == {"reference": "num_hidden_layers is 16", "candidate": "num_hidden_layers is 32"}


@pytest.mark.thorough
def test_the_stored_type_is_kept(check_script, folder):
    build = "model = AutoModelForCausalLM.from_pretrained('big')\nassert model.dtype == torch.bfloat16"
    folder("big")
    assert check_script(script(build), shrink=True, replay=False).candidate.steps == 3


@pytest.mark.thorough
def test_layers_are_sharded_by_their_class(check_script, folder):
    sharding = """
from torch.distributed.fsdp import fully_shard
layers = [part for part in model.modules() if type(part).__name__ in model._no_split_modules]
assert len(layers) == 2
for part in [*layers, model]:
    fully_shard(part, mesh=dist.init_device_mesh("cpu", (world,)))
"""
    source = script(LOADS + sharding).replace("nn.parallel.DistributedDataParallel(model.train())", "model.train()")
    assert_same(check_script(source, folder("big"), shrink=True))


@pytest.mark.thorough
def test_a_fault_is_still_found(check_script, folder):
    result = check_script(script(loss="wrapped(x, labels=x).loss / world"), folder("big"), shrink=True)
    assert alarms(result) == ["gradient-scale"]


@pytest.mark.thorough
def test_a_checkpoint_of_the_shrunk_model_is_loaded_for_real(check_script, folder):
    saving = """
nn.init.ones_(model.lm_head.weight[0])
model.save_pretrained(f"saved-{rank}", is_main_process=True)
dist.barrier()
model = AutoModelForCausalLM.from_pretrained("saved-0")
assert model.lm_head.weight[0].eq(1).all()
"""
    assert_same(check_script(script(LOADS + saving), folder("big"), shrink=True))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("line", "kept"),
    [("model.model.layers[5].requires_grad_(False)", "depth"), ("model.lm_head(torch.ones(128))", "width")],
)
def test_a_size_that_is_written_into_the_script_is_kept(check_script, folder, line, kept):
    name = folder("big", hidden_size=128, intermediate_size=128, num_hidden_layers=6)
    result = check_script(script(f"{LOADS}\n{line}"), name, shrink=True)
    assert_same(result)
    assert f"so the {kept} was kept" in " ".join(result.notices)


@pytest.mark.thorough
def test_a_crash_says_what_was_shrunk(check_script, folder):
    with pytest.raises(SamerunError, match=r"(?s)--shrink had changed LlamaForCausalLM.*cannot be shrunk"):
        check_script(script(f"{LOADS}\nassert model.num_parameters() > 1e9"), folder("big"), shrink=True)


@pytest.mark.thorough
def test_quantized_weights_cannot_be_shrunk(check_script, folder):
    name = folder("big", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(SamerunError, match="big cannot be shrunk, since its weights are stored quantized"):
        check_script(script(), name, shrink=True)


def test_with_nothing_to_shrink_it_says_so(check_script):
    with pytest.raises(SamerunError, match="found nothing to shrink"):
        check_script(script(LINEAR, SQUARES, imports=""), shrink=True)


@pytest.mark.parametrize(
    "build",
    [LOADS, pytest.param("model = LlamaModel(LlamaConfig.from_pretrained('big'))", marks=pytest.mark.thorough)],
)
def test_a_model_too_large_for_the_machine_is_refused_before_it_is_made(check_script, folder, build):
    with pytest.raises(SamerunError, match=r"has [\d,]+ parameters, whose weights alone take at least .*--shrink"):
        check_script(script(build), folder("big", hidden_size=2**20))


@pytest.mark.thorough
def test_a_large_model_that_is_never_allocated_is_not_refused(check_script, folder):
    build = f"with torch.device('meta'):\n    LlamaModel(LlamaConfig.from_pretrained('big'))\n{LINEAR}"
    folder("big", hidden_size=2**20)
    assert_same(check_script(script(build, SQUARES)))


# Its weights take 4.4 MB, and with gradients and Adam's state 17.6 MB in each process.
ADAM = script(LINEAR, SQUARES, imports="", optimizer="Adam")


def test_gradients_and_optimizer_state_count_in_every_rank(check_script, monkeypatch):
    monkeypatch.setattr(observing, "machine_memory", lambda: 34_000_000)
    with pytest.raises(SamerunError, match=r"state of Adam take at least 35\.2 MB in 2 processes"):
        check_script(ADAM)


@pytest.mark.thorough
def test_sides_that_only_fit_one_at_a_time_take_turns(check_script, monkeypatch):
    monkeypatch.setattr(observing, "machine_memory", lambda: 36_000_000)
    assert alarms(check_script(ADAM, replay=False)) == []


@pytest.mark.thorough
def test_a_pretrained_timm_model(check_script):
    pytest.importorskip("timm")
    build = "model = timm.create_model('vit_large_patch16_224', pretrained=True, num_classes=3, img_size=32)"
    result = check_script(script(build, SQUARES, "import timm", "torch.randn(12, 3, 32, 32)"), shrink=True)
    assert_same(result)
    assert "embed_dim 1024 to 32" in " ".join(result.notices)


@pytest.mark.thorough
def test_sizing_a_model_does_not_use_up_its_arguments(check_script):
    pytest.importorskip("timm")
    source = script(
        "model = timm.create_model('test_efficientnet')", SQUARES, "import timm", "torch.randn(12, 3, 32, 32)"
    )
    assert check_script(source, replay=False).candidate.steps == 3


@pytest.mark.thorough
def test_a_diffusers_u_net_with_its_text_encoder(check_script, tmp_path):
    pytest.importorskip("diffusers")
    for part, config in {"unet": {"cross_attention_dim": 768}, "text": {"hidden_size": 768}}.items():
        (tmp_path / "sd" / part).mkdir(parents=True)
        (tmp_path / "sd" / part / "config.json").write_text(json.dumps(config))
    imports = "from diffusers import UNet2DConditionModel\nfrom transformers import CLIPTextModel"
    build = """
model = UNet2DConditionModel.from_pretrained("sd", subfolder="unet")
text = CLIPTextModel.from_pretrained("sd", subfolder="text").requires_grad_(False)
"""
    loss = "wrapped(x, 5, text(x[:, 0, 0].abs().long())[0]).sample.square().mean()"
    result = check_script(script(build, loss, imports, "torch.randn(12, 4, 16, 16)"), shrink=True)
    assert_same(result)
    assert "cross_attention_dim 768 to 32" in " ".join(result.notices)


@pytest.mark.thorough
def test_a_hub_name_needs_only_its_configuration_and_revisions_differ(check_script, tmp_path):
    cache = tmp_path / "cache" / "models--someone--big"
    for revision, commit in {"main": "a" * 40, "v2": "b" * 40}.items():
        for file, text in {f"refs/{revision}": commit, f"snapshots/{commit}/config.json": json.dumps(LLAMA)}.items():
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            (cache / file).write_text(text)
    options = "revision=sys.argv[1], cache_dir='cache', local_files_only=True, dtype=torch.float32"
    source = script(f"model = AutoModelForCausalLM.from_pretrained('someone/big', {options})")
    finding = assert_names(check_two(check_script, source, "main", "v2"), "init-mismatch", "from_pretrained")
    assert finding.evidence == {"reference": "someone/big", "candidate": "someone/big@v2"}
