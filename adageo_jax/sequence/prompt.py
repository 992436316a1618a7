import json
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from tokenizers import Tokenizer

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError
from adageo_jax.memory.segments import find_segment_spans
from adageo_jax.sequence.action_codec import SingleActionCodec
from adageo_jax.settings import MAX_INSTRUCTION_TOKENS

MAX_SEGMENTS = MAX_INSTRUCTION_TOKENS

# The checkpoint needs this text exactly, the typo in the first sentence included.
PROMPT_PREFIX = (
    "<|im_start|>system\n"
    "You are a visual language navigation model, and your should go to the locations to complete "
    "the given task. Compare the observation and instruction to infer your current progress, and "
    "then select the correct direction from the candidates to go to the target location and "
    "finish the task.<|im_end|>\n<|im_start|>user\n"
)
PROMPT_SUFFIX = (
    "These images are your historical observations and your current observation.\n"
    " Your task is to {} \n"
    " You should take one of the following actions:\n MOVE_FORWARD\n TURN_LEFT\n TURN_RIGHT\n STOP."
)
GENERATION_PROMPT = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
ANSWER_END = "<|im_end|>\n"
MARKERS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")


class TokenizedInstruction(NamedTuple):
    ids: list[int]  # the instruction's token ids, without the prompt template
    token_spans: Int[np.ndarray, "tokens 2"]  # each token's start and end character offset
    segment_spans: Int[np.ndarray, "segments 2"]
    suffix_ids: list[int]  # the prompt suffix, the generation prompt and the codec's query tokens


class PromptTokenizer:
    """A prompt is `prefix_ids`, frames between `frame_marker_ids`, and an instruction's suffix."""

    def __init__(self, tokenizer_json: str) -> None:
        try:
            content = json.loads(tokenizer_json) | {"truncation": None, "padding": None}
            chat = Tokenizer.from_str(json.dumps(content))
            # Without added tokens, user text cannot encode to a control token.
            self._plain = Tokenizer.from_str(json.dumps(content | {"added_tokens": []}))
        except Exception as error:  # `tokenizers` raises plain `Exception`
            raise InputError(f"cannot read the tokenizer: {error}") from None
        if missing_markers := [marker for marker in MARKERS if chat.token_to_id(marker) is None]:
            raise InputError(f"the tokenizer lacks {', '.join(missing_markers)}")

        def encode_text(text: str) -> tuple[int, ...]:
            return tuple(chat.encode(text, add_special_tokens=False).ids)

        self.get_token_text = chat.id_to_token
        self.vocabulary_size = max(chat.get_vocab().values()) + 1
        self.prefix_ids = encode_text(PROMPT_PREFIX)
        self.frame_marker_ids = encode_text("<|vision_start|><|vision_end|>")
        self.codec = SingleActionCodec(
            tuple(encode_text(action.name) for action in Action), encode_text(ANSWER_END)
        )
        self._generation_ids = encode_text(GENERATION_PROMPT)
        # BPE merges at the instruction's boundaries can change its token count in the prompt.
        self.max_suffix_length = len(self._encode_suffix("")) + MAX_INSTRUCTION_TOKENS + 64

    def tokenize_instruction(self, text: str) -> TokenizedInstruction:
        if not isinstance(text, str):
            raise InputError(f"the instruction must be a string, not {type(text).__name__}")
        if not text.strip():
            raise InputError("the instruction is empty")
        too_long = f"the instruction is longer than the limit of {MAX_INSTRUCTION_TOKENS} tokens"
        if len(text) > 32 * MAX_INSTRUCTION_TOKENS:
            raise InputError(f"{too_long}: it has {len(text)} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the instruction is not valid Unicode: {error}") from None
        encoding = self._plain.encode(text, add_special_tokens=False)
        suffix_ids = self._encode_suffix(text)
        if len(encoding) > MAX_INSTRUCTION_TOKENS or len(suffix_ids) > self.max_suffix_length:
            raise InputError(f"{too_long}: it has {len(encoding)}")
        if len(segments := find_segment_spans(text)) > MAX_SEGMENTS:
            raise InputError(
                f"the instruction has {len(segments)} clauses; the limit is {MAX_SEGMENTS}"
            )
        return TokenizedInstruction(encoding.ids, np.array(encoding.offsets), segments, suffix_ids)

    def _encode_suffix(self, text: str) -> list[int]:
        token_ids = self._plain.encode(PROMPT_SUFFIX.format(text), add_special_tokens=False).ids
        return [*token_ids, *self._generation_ids, *self.codec.get_query_token_ids()]
