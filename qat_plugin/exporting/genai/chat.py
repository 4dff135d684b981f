"""Chat templates. KerasHub keeps none, but the tokens that mark a turn tell which one a vocabulary was made for."""

from typing import NamedTuple

from qat_plugin.ir.decoder import Vocabulary


class ChatFormat(NamedTuple):
    # The last one ends a turn.
    markers: tuple[str, ...]
    # The text before a turn, with ROLE for who speaks, and the text after it.
    opening: str
    closing: str
    assistant: str = "assistant"
    starts_with_a_token: bool = True

    @property
    def template(self) -> str:
        role = f"{{{{ '{self.assistant}' if message['role'] == 'assistant' else message['role'] }}}}"
        start = "{{ bos_token }}" if self.starts_with_a_token else ""
        turn = _quoted(self.opening).replace("ROLE", f"' }}}}{role}{{{{ '") + "{{ message['content'] }}"
        reply = _quoted(self.opening.replace("ROLE", self.assistant))
        return (
            f"{start}{{% for message in messages %}}{turn}{_quoted(self.closing)}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{reply}{{% endif %}}"
        )


def _quoted(text: str) -> str:
    """Jinja drops some of the line breaks outside an expression."""
    return f"{{{{ '{text}' }}}}"


_FORMATS = (
    ChatFormat(("<|im_start|>", "<|im_end|>"), "<|im_start|>ROLE\n", "<|im_end|>\n", starts_with_a_token=False),
    ChatFormat(
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        "<|start_header_id|>ROLE<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    ChatFormat(("<start_of_turn>", "<end_of_turn>"), "<start_of_turn>ROLE\n", "<end_of_turn>\n", assistant="model"),
    ChatFormat(("<|user|>", "<|assistant|>", "<|end|>"), "<|ROLE|>\n", "<|end|>\n", starts_with_a_token=False),
)


def chat_format(vocabulary: Vocabulary) -> ChatFormat | None:
    return next((each for each in _FORMATS if all(marker in vocabulary.ids for marker in each.markers)), None)


def end_ids(vocabulary: Vocabulary) -> list[int]:
    """The tokenizer's own, and the end of a turn."""
    chat = chat_format(vocabulary)
    of_turns = [vocabulary.ids[chat.markers[-1]]] if chat else []
    return list(dict.fromkeys([*vocabulary.end_ids, *of_turns]))
