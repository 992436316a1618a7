"""Qwen3.5 against transformers, at sizes that the oracle does not cover."""

import shutil

import numpy as np
import pytest
from einops import rearrange
from scipy.special import log_softmax
from tokenizers import Tokenizer

import adageo_jax
from adageo_jax.core.file_io import read_json
from adageo_jax.sequence import prompt
from adageo_jax.sequence.window import select_window_frames
from tests.support.recordings import POLICY, OracleCase, convert_oracle


@pytest.mark.slow
def test_untied_model_matches_transformers_on_portrait_frames(torch, tmp_path):
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    config = read_json(POLICY / "config.json")
    config = {key: config[key] for key in config if key.endswith(("_config", "_token_id"))}
    text = config["text_config"]
    text.update(hidden_size=40, head_dim=48, num_attention_heads=3, num_key_value_heads=1)
    text.update(linear_num_key_heads=3, linear_num_value_heads=3, linear_conv_kernel_dim=3)
    text.update(layer_types=["full_attention", "linear_attention"] * 2, num_hidden_layers=4)
    text.update(tie_word_embeddings=False)
    text["rope_parameters"]["mrope_section"] = [3, 2, 1]
    config["vision_config"].update(hidden_size=36, num_heads=3, out_hidden_size=40, depth=2)
    config["vision_config"]["num_position_embeddings"] = 25
    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(Qwen3_5Config(**config)).float().eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    model.save_pretrained(tmp_path / "policy")
    for name in ("tokenizer.json", "processor_config.json"):
        shutil.copy(POLICY / name, tmp_path / "policy")

    instruction = OracleCase("nav").instruction * 7
    frames = np.array(OracleCase("nav").frames[:12]).transpose(0, 2, 1, 3)
    policy = adageo_jax.load(
        convert_oracle(tmp_path / "out", tmp_path / "policy", None),
        {"dtype": "float32", "camera.width": 96, "camera.height": 160},  # prevents cropping
    )
    episode = policy.start(instruction)
    tokenizer = Tokenizer.from_file(str(POLICY / "tokenizer.json"))
    for step, frame in enumerate(frames):
        window = frames[select_window_frames(step)]
        image = "<|vision_start|>" + "<|image_pad|>" * 15 + "<|vision_end|>"
        chat = prompt.PROMPT_PREFIX + image * len(window) + prompt.PROMPT_SUFFIX.format(instruction)
        ids = torch.tensor([tokenizer.encode(chat + prompt.GENERATION_PROMPT + "TURN").ids])
        pixels = rearrange(
            np.stack([window / 127.5 - 1] * 2),
            "t n (r i y) (c j x) rgb -> (n r c i j) (rgb t y x)",
            i=2, j=2, y=16, x=16,
        )  # fmt: skip
        with torch.no_grad():
            output = model(
                input_ids=ids,
                mm_token_type_ids=(ids == config["image_token_id"]).int(),
                pixel_values=torch.tensor(pixels).float(),
                image_grid_thw=torch.tensor([[1, 10, 6]] * len(window)),
            )
        logits = output.logits[0].numpy()
        stop, move, turn = log_softmax(logits[-2, [282, 280, 259]])
        expected = [stop, move, *(turn + log_softmax(logits[-1, [284, 285]]))]
        np.testing.assert_allclose(episode.step(frame).logprobs, expected, atol=5e-5)
