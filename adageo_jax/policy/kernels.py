from adageo_jax.models.config import NavigatorConfig
from adageo_jax.ops.attention import AttentionSpec
from adageo_jax.ops.delta_rule import DeltaRuleSpec


def get_kernel_specs(model: NavigatorConfig) -> dict[str, AttentionSpec | DeltaRuleSpec]:
    """Returns the spec of each kernel by name, assuming a large geometry KV cache."""
    attention, delta_net, vision = model.decoder.attention, model.decoder.delta_net, model.vision
    decoder_head_shape = attention.heads, attention.key_heads, attention.head_width
    specs: dict[str, AttentionSpec | DeltaRuleSpec] = {
        "vision attention": AttentionSpec(vision.heads, vision.heads, vision.head_width),
        "decoder attention": AttentionSpec(*decoder_head_shape, is_large_cache=True, causal=True),
        "delta rule": DeltaRuleSpec(delta_net.key_width, delta_net.value_width),
    }
    if model.geometry:
        size = model.geometry.vggt.aggregator
        vggt_shape = size.heads, size.heads, size.head_width
        specs["vggt attention"] = AttentionSpec(*vggt_shape)
        specs["geometry cache attention"] = AttentionSpec(*vggt_shape, is_large_cache=True)
    return specs
