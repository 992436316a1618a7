"""The smallest model that has every kind of layer, for training tests."""

from adageo_jax.configs import paper


def get_config():
    config = paper.get_config()
    config.dtype, config.memory.budget = "float32", 100
    train, sizes = config.train, config.train.sizes
    encoder = {"width": 16, "depth": 1, "heads": 1, "mlp_width": 16}
    sizes.vision.update(encoder, temporal_patch_size=1, position_count=4)
    sizes.decoder.update(width=32, mlp_width=1024, layers=("linear_attention", "full_attention"))
    sizes.decoder.delta_net.update(key_heads=1, key_width=8, value_heads=1, value_width=8)
    sizes.decoder.attention.update(heads=2, key_heads=1, head_width=16)
    sizes.vggt.update(position_side=2, dino=encoder, aggregator=encoder, camera_head=encoder)
    sizes.vggt.camera_head.width = 32
    sizes.vggt.dense_heads.update(levels=(0,) * 4, level_widths=(8,) * 4, width=8)
    train.update(fusion=((0, 0),), vision_blocks=True, buckets=(24,), loader_threads=2)
    train.update(batch_size=16, micro_batch=8, steps=24, log_every=1, save_every=6)
    train.optimizer.update(learning_rate=3e-2, merger_learning_rate=1e-2)
    train.aids.frame_loss = 0.2
    return config
