"""The Qwen3.5 implementation of transformers on random weights, with the 9-frame prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import repeat
from PIL import Image
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

from adageo_jax.bench.timing import Frame
from adageo_jax.bench.torch_weights import fill_random
from adageo_jax.bench.workload import WINDOW_FRAME_COUNT, Workload

NEW_TOKEN_COUNT = 2  # the minimum that identifies an action other than STOP
IMAGE, VIDEO, START, END, WORD = range(1, 6)  # token ids


class Qwen:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.patch_count = workload.grid[0] * workload.grid[1]
        frame = [START, *[IMAGE] * (self.patch_count // 4), END]
        prefix, suffix = [WORD] * workload.prefix_length, [WORD] * workload.suffix_length
        self.prompt = prefix + frame * WINDOW_FRAME_COUNT + suffix
        options: dict[str, Any] = {**workload.qwen, "attn_implementation": "sdpa"}
        config = Qwen3_5Config(
            **options,
            image_token_id=IMAGE,
            video_token_id=VIDEO,
            vision_start_token_id=START,
            vision_end_token_id=END,
        )
        with torch.device("meta"):
            model: Any = Qwen3_5ForConditionalGeneration(config)
        self.model = model.bfloat16().to_empty(device=device).eval().requires_grad_(False)
        self.model.tie_weights()
        for name, weight in self.model.named_parameters():
            fill_random(weight)
            if "visual" in name and "norm" in name and name.endswith("weight"):
                weight += 1
            if name.endswith("A_log"):
                weight -= 3  # faster decays would reach denormals, which are slow
        for frequencies in self.model.buffers():
            frequencies.fill_(0.01)

    def preprocess(self, rgb: Frame) -> torch.Tensor:
        vision = self.model.config.vision_config
        pixels = resize_frame(rgb, self.workload.grid, vision.patch_size, self.device) * 2 - 1
        size, pattern = vision.patch_size, "(r a y) (c b x) n -> (r c a b) (n t y x)"
        return repeat(pixels, pattern, a=2, b=2, y=size, x=size, t=vision.temporal_patch_size)

    def generate(self, window: Sequence[torch.Tensor]) -> torch.Tensor:
        """Generates the action tokens, computing logits only at the last position."""
        lengths = {"min_new_tokens": NEW_TOKEN_COUNT, "max_new_tokens": NEW_TOKEN_COUNT}
        inputs = self._build_inputs(self.prompt, window)
        return self.model.generate(**inputs, **lengths, do_sample=False)

    def start_training(self) -> list[torch.Tensor]:
        """Returns the trainable weights. The vision blocks stay frozen."""
        self.model.train().requires_grad_()
        self.model.model.visual.requires_grad_(False).merger.requires_grad_()
        # Checkpointing the entire model would also backpropagate through the frozen blocks.
        self.model.model.language_model.gradient_checkpointing_enable({"use_reentrant": False})
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def compute_loss(self, frames: Sequence[torch.Tensor]) -> torch.Tensor:
        """Each window of `frames` is one sample. Computes logits only at labeled positions."""
        answer_length = self.workload.answer_length
        inputs = self._build_inputs(self.prompt + [WORD] * (answer_length - 1), frames)
        logits = self.model(**inputs, use_cache=False, logits_to_keep=answer_length).logits
        return -logits.float().log_softmax(-1)[..., WORD].mean()

    def count_flops(self, training: bool = False) -> int:
        """Counts FLOPs per step or sample, without masked scores and the delta rule (1%)."""
        text, vision = self.model.config.text_config, self.model.config.vision_config
        tower, answer_length = self.model.model.visual, self.workload.answer_length
        token_count = len(self.prompt) + (answer_length if training else NEW_TOKEN_COUNT) - 1
        total_patches = WINDOW_FRAME_COUNT * self.patch_count

        def count_token_flops(module: torch.nn.Module) -> int:
            return 2 * sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)

        tower_flops = count_token_flops(tower.blocks) + count_token_flops(tower.patch_embed)
        tower_flops += 4 * self.patch_count * vision.hidden_size * vision.depth
        merger_flops = count_token_flops(tower.merger) // 4
        attention_flops = 2 * token_count * text.num_attention_heads * text.head_dim
        decoder_flops = count_token_flops(self.model.model.language_model.layers)
        decoder_flops += attention_flops * text.layer_types.count("full_attention")
        head_flops = 2 * text.vocab_size * text.hidden_size
        if training:  # a backward pass costs two forward passes, and the decoder is rematerialized
            language_flops = 4 * token_count * decoder_flops + 3 * answer_length * head_flops
            return total_patches * (tower_flops + 3 * merger_flops) + language_flops
        language_flops = token_count * decoder_flops + NEW_TOKEN_COUNT * head_flops
        return total_patches * (tower_flops + merger_flops) + language_flops

    def _build_inputs(
        self, prompt: list[int], frames: Sequence[torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        ids = torch.tensor([prompt] * (len(frames) // WINDOW_FRAME_COUNT), device=self.device)
        grids = torch.tensor([(1, *self.workload.grid)] * len(frames), device=self.device)
        return {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "mm_token_type_ids": (ids == IMAGE).int(),
            "pixel_values": torch.cat(list(frames)),
            "image_grid_thw": grids,
        }


def resize_frame(
    rgb: Frame, grid: tuple[int, int], patch_size: int, device: torch.device
) -> torch.Tensor:
    """Resizes `rgb` to the patch grid, and scales its values to the range 0 to 1."""
    size = grid[1] * patch_size, grid[0] * patch_size
    image = np.array(Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC))
    return torch.from_numpy(image).to(device).bfloat16() / 255
