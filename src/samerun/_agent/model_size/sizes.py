"""Which of a model's settings are its sizes, and what they become. Shrinking twice changes nothing more."""

from collections.abc import Mapping
from typing import Any

from samerun._core.jobs import Shrink

# One width for all, so that models which feed each other still fit. The output layer's cost is this times the
# vocabulary for each token, and dwarfs the rest.
WIDTH = 32
_HEAD_COUNTS = (4, 2, 1)
_LAYERS = 2
_MOST_LAYERS = 8


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_MAIN_WIDTHS = _names("embed_dim hidden_size d_model n_embd n_embed dim emb_dim hidden_sizes embed_dims dims channels")
_HEADS = _names(
    "num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "encoder_num_attention_heads decoder_num_attention_heads"
)
_SHARED_HEADS = _names("num_key_value_heads num_kv_heads n_kv_heads")
_HEAD_WIDTHS = _names("head_dim d_kv kv_channels d_head attention_head_size rotary_dim")
_LIMITS = {
    **dict.fromkeys(_MAIN_WIDTHS, WIDTH),
    **dict.fromkeys(
        _names(
            "embedding_size projection_dim projection_size word_embed_proj_dim pooler_hidden_size out_hidden_size "
            "cross_attention_hidden_size encoder_hidden_size decoder_hidden_size output_hidden_size q_lora_rank "
            "kv_lora_rank hidden_dim conv_dim"
        ),
        WIDTH,
    ),
    **dict.fromkeys(
        _names(
            "intermediate_size n_inner d_ff d_inner ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim mlp_dim "
            "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp"
        ),
        2 * WIDTH,
    ),
    **dict.fromkeys(_names("num_experts num_local_experts n_routed_experts"), 8),
    **dict.fromkeys(_names("num_experts_per_tok n_group"), 2),
    "topk_group": 1,
}
_DEPTHS = _names(
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers num_decoder_layers "
    "num_single_layers depth depths layers layers_per_block transformer_layers_per_block"
)
_FOR_EACH_LAYER = _names("layer_types mlp_layer_types layers_block_type no_rope_layers attention_layers")
# Those of diffusers that a text encoder's width must match.
_CONDITIONS = _names("cross_attention_dim joint_attention_dim caption_channels pooled_projection_dim encoder_hid_dim")
# Its group norms have 32 groups, and a group of one channel would cancel the bias and the time step.
_CHANNELS = 2 * WIDTH


def smaller(values: Mapping[str, Any], how: Shrink, was_shrunk: bool = False) -> dict[str, Any]:
    """The settings of transformers or timm to change. A script may have set more since it `was_shrunk`."""
    width = next((values[name] for name in _MAIN_WIDTHS if _is_size(values.get(name))), None)
    narrows = how.narrow and width is not None and (was_shrunk or _limited(width, WIDTH) != width)
    return _changed(values, (_narrow(values, width) if narrows else {}) | (_shallow(values) if how.shallow else {}))


def smaller_diffuser(values: Mapping[str, Any], how: Shrink) -> dict[str, Any]:
    """The blocks of a U-Net or an autoencoder all stay, since they set the resolution."""
    new = _shallow(values) if how.shallow else {}
    if how.narrow:
        new |= _within(values, {"block_out_channels": _CHANNELS, **dict.fromkeys(_CONDITIONS, WIDTH)})
        if "block_out_channels" in _changed(values, new):
            # These count heads in some U-Nets, and a head's channels in others.
            heads = (name for name in ("attention_head_dim", "num_attention_heads") if _is_size(values.get(name)))
            new |= {name: _each(values[name], lambda _: 8) for name in heads}
        elif "block_out_channels" not in values and _is_size(values.get("attention_head_dim")):
            # A head keeps its width, which the rotary axes add up to.
            new |= _within(values, {"num_attention_heads": 2, "ffn_dim": 4 * WIDTH})
            inner = values["attention_head_dim"] * values.get("num_attention_heads", 0)
            for name in ("caption_projection_dim", "cross_attention_dim"):
                if values.get(name) == inner and (name != "cross_attention_dim" or values.get("caption_channels")):
                    new[name] = values["attention_head_dim"] * new["num_attention_heads"]
    return _changed(values, new)


def _narrow(values: Mapping[str, Any], width: Any) -> dict[str, Any]:
    new = _within(values, _LIMITS)
    if "depths" in values and type(values.get("embed_dim")) is type(values.get("hidden_size")) is int:
        # Each stage doubles the width, and `hidden_size` is the last one's.
        new["hidden_size"] = values["hidden_size"] * new["embed_dim"] // values["embed_dim"]
    names = [name for name in _HEADS if _is_size(values.get(name))]
    new |= {name: _each(values[name], lambda old: next(n for n in _HEAD_COUNTS if n <= old)) for name in names}
    if not names or type(heads := new[names[0]]) is not int or type(width) is not int:
        return new
    for name in _SHARED_HEADS:
        if type(shared := values.get(name)) is int:
            new[name] = heads if shared >= values[names[0]] else min(shared, max(heads // 2, 1))
    # With latent attention, a head's width does not follow from the model's.
    if "qk_rope_head_dim" not in values:
        head = min(width, WIDTH) // heads
        new |= {name: head for name in _HEAD_WIDTHS if _is_size(values.get(name))}
        for name in ("rope_parameters", "rope_scaling"):
            if isinstance(rope := values.get(name), dict):
                new[name] = _rotary(rope, int(head * rope.get("partial_rotary_factor", 1)) // 2)
    return new


def _rotary(rope: dict[str, Any], frequencies: int) -> dict[str, Any]:
    new: dict[str, Any] = {name: rope[name][:frequencies] for name in ("short_factor", "long_factor") if name in rope}
    if sections := rope.get("mrope_section"):
        new["mrope_section"] = [frequencies - len(sections) + 1] + [1] * (len(sections) - 1)
    return rope | new


def _shallow(values: Mapping[str, Any]) -> dict[str, Any]:
    """Deep enough for one layer of each kind."""
    patterns = {name: values[name] for name in _FOR_EACH_LAYER if isinstance(values.get(name), list | tuple)}
    firsts = (pattern.index(kind) + 1 for pattern in patterns.values() for kind in pattern)
    layers = min(max([_LAYERS, *firsts]), _MOST_LAYERS)
    new = _within(values, {**dict.fromkeys(_DEPTHS, layers), "first_k_dense_replace": 1})
    return new | {name: pattern[:layers] for name, pattern in patterns.items()} if new else new


def _is_size(value: Any) -> bool:
    sizes = value if isinstance(value, list | tuple) and value else [value]
    return all(type(size) is int and size > 0 for size in sizes)


def _each(value: Any, change: Any) -> Any:
    return type(value)(map(change, value)) if isinstance(value, list | tuple) else change(value)


def _limited(value: Any, limit: int) -> Any:
    return _each(value, lambda size: min(size, limit))


def _within(values: Mapping[str, Any], limits: Mapping[str, int]) -> dict[str, Any]:
    return {name: _limited(values[name], limit) for name, limit in limits.items() if _is_size(values.get(name))}


def _changed(values: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in new.items() if value != values[name]}
