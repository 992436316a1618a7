"""A user's config for release 0.5.0: the cheapest policy that `adageo demo` accepts.

The stored demo resumes only under these values, so do not change them.
"""

import window_config


def get_config():
    config = window_config.get_config()
    # The demo always collects 72 routes: few, nearly uniform frames keep the archive small.
    config.camera.update(width=16, height=16, hfov=20.0)
    config.motion.update(forward=1.0, turn=30.0)
    config.train.update(layout="stream", fusion=(), steps=2)
    config.train.sizes.decoder.layers = ("full_attention",)
    config.train.optimizer.muon_learning_rate = 3e-2  # its labels are part of the stored state
    return config
