"""A language model as a function of its newest tokens, in which only `Attend` knows of the earlier ones.

Every tensor has the batch first and the tokens second. Queries, keys and values have their heads side by side on a
third axis.
"""

from dataclasses import dataclass

import numpy as np

from qat_plugin.ir.ops import Move, Op
from qat_plugin.ir.program import Program


@dataclass(frozen=True, eq=False, kw_only=True)
class Rotate(Op):
    """Turns pairs of values in each head by an angle that depends on the second input, the position."""

    head_size: int
    # A row for each position, and a column for each pair. The values behind the last pair stay as they are.
    cosines: np.ndarray
    sines: np.ndarray
    # Whether a pair is two neighbours. Otherwise all the first values come before all the second ones.
    interleaved: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Attend(Op):
    """Attention of queries, keys and values to themselves and to those of the earlier tokens."""

    heads: int
    # Each serves as many neighbouring heads of queries.
    key_heads: int
    head_size: int
    scale: float
    # The scaled scores become `cap * tanh(scores / cap)`.
    cap: float | None = None
    # For each head, what a score loses for every token between its query and its key.
    slopes: np.ndarray | None = None
    # How many keys a query sees, with its own.
    window: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class LastToken(Move):
    """Keeps one token of each sequence."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Positions(Op):
    """The positions of the newest tokens, from those and the mask of all tokens."""


@dataclass(frozen=True)
class Decoder:
    # From the newest tokens and their positions to the logits of the last one.
    program: Program
    # The most tokens that a sequence can have.
    length: int

    @property
    def attentions(self) -> list[Attend]:
        return [node.op for node in self.program.nodes if isinstance(node.op, Attend)]

    @property
    def vocabulary_size(self) -> int:
        return self.program.outputs[0].shape[-1] or 0


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """How a task turns text into tokens."""

    ids: dict[str, int]
    special_tokens: list[str]
    # A tokenizer has the model of SentencePiece, or else it cuts a text into words and merges pairs of their bytes.
    sentencepiece: bytes | None
    split_pattern: str
    merges: list[str]
    # The token that every prompt starts with, if there is one.
    start_id: int | None
    end_ids: list[int]
    # The token for padding, unless it also stands for text.
    pad_id: int | None
    chat_template: str | None
    # Some texts with their tokens, less the start token, for checking a tokenizer.
    samples: dict[str, list[int]]
