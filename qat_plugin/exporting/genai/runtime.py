"""Run a folder in ONNX Runtime GenAI, which is for a worker only."""

from collections.abc import Sequence
from importlib.metadata import version

import numpy as np

NAME = f"ONNX Runtime GenAI {version('onnxruntime-genai')}"


class Runner:
    def __init__(self, folder: str) -> None:
        import onnxruntime_genai

        self._genai = onnxruntime_genai
        self._model = onnxruntime_genai.Model(folder)

    def generate(self, prompt: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """So many greedy tokens, and the logits that each was chosen by."""
        length = len(prompt) + count
        options = self._genai.GeneratorParams(self._model)
        options.set_search_options(min_length=length, max_length=length, do_sample=False)
        generator = self._genai.Generator(self._model, options)
        generator.append_tokens(prompt)
        logits = []
        for _ in range(count):
            logits.append(np.array(generator.get_logits()).ravel())
            generator.generate_next_token()
        return np.array(generator.get_sequence(0))[len(prompt) :], np.stack(logits)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = self._genai.Tokenizer(self._model)
        return [list(map(int, tokenizer.encode(text))) for text in texts]
