"""A policy of 250,000 parameters that learns the generated houses on a CPU. See docs/demo.md.

adageo demo --config demo --out runs/window

Different from `paper`: everything is small and starts from random weights, VGGT included, which
stays untrained. The vision blocks train. The decoder has only attention layers. Frames are wide and
low, and steps and turns are twice as large. It uses Muon, and all of `train.aids`.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper
from adageo_jax.sim.houses.instructions import phrases


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.dtype, config.max_steps = "float32", 100
    config.camera.update(width=64, height=16, hfov=120.0, elevation=0.9)
    config.motion.update(forward=0.5, turn=30.0)
    config.memory.budget = 1000

    sizes = config.train.sizes
    sizes.vision.update(width=32, depth=1, heads=1, mlp_width=64)
    sizes.vision.update(patch_size=8, temporal_patch_size=1, position_count=64)
    sizes.decoder.update(width=64, mlp_width=128, vocabulary=512, layers=("full_attention",) * 4)
    sizes.decoder.attention.update(heads=4, key_heads=4, head_width=16, rotary_share=0.5)
    sizes.decoder.attention.update(rotary_base=100.0, rotary_sections=(2, 1, 1))
    size = {"width": 8, "depth": 1, "heads": 1, "mlp_width": 8}
    sizes.vggt.update(patch_size=8, position_side=4, registers=1, dino=size, aggregator=size)
    sizes.vggt.camera_head.update(size, width=16)
    sizes.vggt.dense_heads.update(levels=(0,) * 4, level_widths=(4,) * 4, width=8)

    train = config.train
    train.update(layout="window", fusion=((0, 0),), vision_blocks=True, phrases=phrases())
    train.aids.update(inflection_repeats=3, early_stops=2, mirror=True)
    train.aids.update(frame_loss=0.2, text_loss=0.12)
    train.optimizer.update(learning_rate=4e-3, merger_learning_rate=4e-3, muon_learning_rate=8e-3)
    train.optimizer.update(warm_up=0.01, weight_decay=0.03)
    train.update(steps=4600, batch_size=32, micro_batch=16, remat="none", buckets=(26, 40))
    train.update(loader_threads=1, frame_cache_mib=4096, log_every=100, save_every=2000)
    return config
