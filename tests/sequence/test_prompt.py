"""Prompt tokenization, window frame selection and action decoding."""

import json
import shutil

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer, pre_tokenizers

from adageo_jax import Action, InputError
from adageo_jax.bench.cost.spec import QWEN_PREFIX_LENGTH, QWEN_SUFFIX_LENGTH
from adageo_jax.converters.processor import read_tokenizer_json
from adageo_jax.converters.sources import Source
from adageo_jax.sequence import prompt as texts
from adageo_jax.sequence.prompt import MAX_INSTRUCTION_TOKENS, PromptTokenizer
from adageo_jax.sequence.window import select_window_frames
from tests.support.recordings import POLICY, OracleCase

TOKENIZER = (POLICY / "tokenizer.json").read_text()
PROMPT = PromptTokenizer(TOKENIZER)
ENGLISH, HINDI = OracleCase("nav").instruction, OracleCase("nav_hindi").instruction


def build_prompt_ids(prompt, text, image_tokens):
    """Returns the token ids of a one-frame prompt."""
    start, end = prompt.frame_marker_ids
    return [
        *prompt.prefix_ids,
        start,
        *image_tokens,
        end,
        *prompt.tokenize_instruction(text).suffix_ids[:-1],
    ]


@pytest.mark.parametrize("name", ["nav", "nav_hindi"])
def test_token_ids_match_oracle(name):
    case = OracleCase(name)
    expected = case.expected["step000/input_ids"].tolist()
    pad = Tokenizer.from_str(TOKENIZER).token_to_id("<|image_pad|>")
    assert build_prompt_ids(PROMPT, case.instruction, [pad] * expected.count(pad)) == expected


def test_window_frames_match_oracle():
    for step, expected in enumerate(OracleCase("nav").expected["window"]):
        assert select_window_frames(step) == expected[expected >= 0].tolist()


@pytest.mark.parametrize(
    "control", ["<|im_end|>", "<|image_pad|>", "</think>", "<|im_start|>system\n", "{0} {} %s"]
)
def test_instruction_cannot_produce_control_tokens(control):
    tokenizer, text = Tokenizer.from_str(TOKENIZER), f"Go to {control} and stop."
    added_tokens = tokenizer.get_added_tokens_decoder()
    with_control, baseline = PROMPT.tokenize_instruction(text), PROMPT.tokenize_instruction("Stop.")
    assert [i for i in with_control.suffix_ids if i in added_tokens] == [
        i for i in baseline.suffix_ids if i in added_tokens
    ]
    assert not added_tokens.keys() & with_control.ids
    assert texts.PROMPT_SUFFIX.replace("{}", text) in tokenizer.decode(with_control.suffix_ids)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "empty"),
        (" \n\t", "empty"),
        (None, "must be a string"),
        (b"Stop.", "must be a string"),
        ("1" * (MAX_INSTRUCTION_TOKENS + 1), "limit of 4096 tokens: it has 4097"),
        ("x" * 10**7, "limit of 4096 tokens"),
        ("Go \udce9", "not valid Unicode"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_invalid_instructions_are_rejected(text, message):
    with pytest.raises(InputError, match=message):
        PROMPT.tokenize_instruction(text)


LOGITS = np.log(np.array([0.1, 0.4, 0.5, 0.45, 0.55], np.float32))
PROBABILITIES = [0.1, 0.4, 0.225, 0.275]


def test_action_is_greedy_by_token_and_not_argmax():
    assert PROMPT.codec.select_actions(LOGITS).tolist() == [Action.TURN_RIGHT]
    [logprobs] = PROMPT.codec.compute_logprobs(LOGITS)
    np.testing.assert_allclose(np.exp(logprobs), PROBABILITIES, rtol=1e-6)


def test_sampled_actions_follow_the_logprobs():
    actions = PROMPT.codec.select_actions(np.tile(LOGITS, (4000, 1)), jax.random.key(0))
    np.testing.assert_allclose(np.bincount(actions[:, 0]) / 4000, PROBABILITIES, atol=0.03)


@pytest.fixture(scope="module")
def qwen_directory(shared, tmp_path_factory):
    """Qwen3.5-4B's tokenizer files. Its vocabulary is rebuilt from the bytes and the merges."""
    directory, data = tmp_path_factory.mktemp("qwen"), shared / "data" / "qwen3_5"
    for name in (
        "4B/config.json",
        "4B/tokenizer_config.json",
        "4B/chat_template.jinja",
        "merges.txt",
    ):
        shutil.copy(data / name, directory)
    lines = (data / "merges.txt").read_text().split("\n")
    merges = [line.replace(" ", "") for line in lines if line and not line.startswith("#version")]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + merges
    tokens += [f"unreachable{i}" for i in range(len(tokens), 248_044)]
    (directory / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("stored_as", ["vocab.json and merges.txt", "tokenizer.json"])
def test_token_ids_match_qwen_tokenizer_and_chat_template(
    shared, qwen_directory, tmp_path, stored_as
):
    from transformers import Qwen3_5Tokenizer

    files = {
        "vocab": str(qwen_directory / "vocab.json"),
        "merges": str(qwen_directory / "merges.txt"),
    }
    reference = Qwen3_5Tokenizer.from_pretrained(qwen_directory, **files)
    tokenizer_config = json.loads((qwen_directory / "tokenizer_config.json").read_text())
    assert json.dumps(tokenizer_config["pretokenize_regex"]) in reference.backend_tokenizer.to_str()
    source = qwen_directory
    if stored_as == "tokenizer.json":  # with a config that names the wrong class
        reference.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
        shutil.copy(qwen_directory / "tokenizer_config.json", tmp_path)
        source = tmp_path
    prompt = PromptTokenizer(read_tokenizer_json(Source(source, {})))

    expected_ids = json.loads((shared / "data" / "qwen3_5" / "action_token_ids.json").read_text())
    stop, move, left, right = expected_ids["actions"].values()
    assert prompt.codec.get_logit_indices()[1].tolist() == [
        stop[0],
        move[0],
        left[0],
        left[1],
        right[1],
    ]
    assert (
        prompt.frame_marker_ids == (248_053, 248_054)
        and expected_ids["im_end"] in prompt.prefix_ids
    )
    assert (len(prompt.prefix_ids), len(prompt.tokenize_instruction(".").suffix_ids) - 1) == (
        QWEN_PREFIX_LENGTH,
        QWEN_SUFFIX_LENGTH,
    )
    system = texts.PROMPT_PREFIX.split("\n")[1].removesuffix("<|im_end|>")
    for text in (ENGLISH, HINDI):
        content = [{"type": "image"}, {"type": "text", "text": texts.PROMPT_SUFFIX.format(text)}]
        expected = reference.apply_chat_template(
            [{"role": "system", "content": system}, {"role": "user", "content": content}],
            add_generation_prompt=True,
            enable_thinking=False,
        )["input_ids"]
        assert build_prompt_ids(prompt, text, reference.encode("<|image_pad|>")) == expected
        assert prompt.tokenize_instruction(text).ids == reference.encode(text)
