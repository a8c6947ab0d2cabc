"""What each setting becomes, with no library."""

import pytest

from samerun._agent.model_size.sizes import smaller, smaller_diffuser
from samerun._core.jobs import Shrink

LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}


def test_only_sizes_change_and_heads_stay_grouped():
    assert smaller(LLAMA, Shrink()) == {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
    assert smaller(LLAMA | {"num_key_value_heads": 32}, Shrink())["num_key_value_heads"] == 4


@pytest.mark.parametrize("was_shrunk", [False, True])
def test_a_small_model_stays_as_it_is(was_shrunk):
    assert smaller(LLAMA | smaller(LLAMA, Shrink()), Shrink(), was_shrunk) == {}


def test_the_width_or_the_depth_can_be_kept():
    assert smaller(LLAMA, Shrink(narrow=False)) == {"num_hidden_layers": 2}
    assert "num_hidden_layers" not in smaller(LLAMA, Shrink(shallow=False))


def test_one_layer_of_each_kind_remains():
    new = smaller(LLAMA | {"layer_types": ["sliding", "sliding", "sliding", "full"] * 8}, Shrink())
    assert (new["num_hidden_layers"], new["layer_types"]) == (4, ["sliding", "sliding", "sliding", "full"])


def test_rotary_sections_add_up_to_the_new_head():
    new = smaller(LLAMA | {"rope_parameters": {"mrope_section": [16, 24, 24], "rope_theta": 1e6}}, Shrink())
    assert new["rope_parameters"] == {"mrope_section": [2, 1, 1], "rope_theta": 1e6}


def test_a_u_net_keeps_its_resolutions_and_fits_a_shrunk_text_encoder():
    unet = {"block_out_channels": (320, 640, 1280), "cross_attention_dim": 768, "in_channels": 4, "sample_size": 64}
    assert smaller_diffuser(unet, Shrink()) == {
        "block_out_channels": (64, 64, 64),
        "cross_attention_dim": smaller({"hidden_size": 768}, Shrink())["hidden_size"],
    }
