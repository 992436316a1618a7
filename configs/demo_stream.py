"""The default of `adageo demo`: the `demo` model in the stream layout. See docs/streaming.md.

adageo demo --out runs/demo

Different from `demo`: a step is 16 complete episodes, at twice the learning rates. There is no text
loss, since the text comes before the frames. STOP is labelled earlier, since this policy tends to
overshoot its goal. Training updates the geometry KV cache at every frame, so its budget is smaller,
and the confidence heads are disabled.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import demo


def get_config() -> ConfigDict:
    config = demo.get_config()
    config.memory.budget, config.memory.weights.confidence = 150, 0.0
    train = config.train
    train.update(layout="stream", steps=1560, batch_size=16, micro_batch=8, buckets=(40,))
    train.stream.update(frames=24, chunk=16)
    train.sizes.decoder.attention.rotary_base = 1000.0  # the lowest frequency spans an episode
    train.aids.update(text_loss=0.0, frame_loss=1.0, early_stops=4)
    train.optimizer.update(learning_rate=8e-3, merger_learning_rate=8e-3, muon_learning_rate=16e-3)
    return config
