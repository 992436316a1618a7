"""A user's config for release 0.5.0: a tiny window policy, trained from random weights.

The stored runs resume only under these values, so do not change them.
"""

from adageo_jax.configs import paper


def get_config():
    config = paper.get_config()
    config.dtype, config.max_steps, config.memory.budget = "float32", 60, 150
    config.camera.update(width=24, height=16, hfov=69.0)
    config.motion.update(forward=0.5, turn=30.0)

    train, sizes = config.train, config.train.sizes
    encoder = {"width": 8, "depth": 1, "heads": 1, "mlp_width": 8}
    sizes.vision.update(encoder, patch_size=4, temporal_patch_size=1, position_count=4)
    # One layer type halves the compile time. The stream checkpoint has the other type.
    sizes.decoder.update(width=16, mlp_width=16, layers=("full_attention",) * 2)
    sizes.decoder.delta_net.update(key_heads=1, key_width=8, value_heads=1, value_width=8)
    sizes.decoder.attention.update(heads=2, key_heads=1, head_width=8, rotary_share=0.75)
    sizes.decoder.attention.update(rotary_base=100.0, rotary_sections=(1, 1, 1))
    sizes.vggt.update(patch_size=4, position_side=2, dino=encoder, aggregator=encoder)
    sizes.vggt.camera_head.update(encoder, width=16)
    sizes.vggt.dense_heads.update(levels=(0,) * 4, level_widths=(4,) * 4, width=8)

    train.update(fusion=((0, 0),), vision_blocks=True, remat="none", buckets=(96,))
    train.update(steps=4, batch_size=2, micro_batch=2, loader_threads=1, log_every=1, save_every=2)
    train.optimizer.update(learning_rate=2e-2, merger_learning_rate=1e-2)
    return config
