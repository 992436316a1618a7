from jaxtyping import Array, Float, UInt8

Pixels = UInt8[Array, "height width 3"]
Patches = Float[Array, "rows columns width"]
LevelPatches = Float[Array, "rows columns level_width"]  # from a level of VGGT's aggregator
ImageTokens = Float[Array, "groups decoder_width"]  # one for each group of merged patches
HiddenStates = Float[Array, "tokens width"]
