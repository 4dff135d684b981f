"""Continue a prompt with a language model's .tflite file, in LiteRT's interpreter alone.

The file comes from `qat.export(task, "model.tflite", format="litert")`. It has no tokenizer, so the prompt is token
ids, as `task.preprocessor.generate_preprocess` gives them. `task.preprocessor.tokenizer.detokenize` reads the result.
"""

import argparse

import numpy as np
from ai_edge_litert.interpreter import Interpreter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("prompt", type=int, nargs="+", help="token ids")
parser.add_argument("--count", type=int, default=32, help="the most tokens to add")
parser.add_argument("--end", type=int, nargs="*", default=[], help="the ids that end a text")
parser.add_argument("--threads", type=int, default=1)
options = parser.parse_args()

interpreter = Interpreter(options.file, num_threads=options.threads)
prefill = interpreter.get_signature_runner("prefill")
decode = interpreter.get_signature_runner("decode")

# Each layer has keys and values, by batch, head, position and value.
inputs = prefill.get_input_details()
cache = {name: np.zeros(spec["shape"], "float32") for name, spec in inputs.items() if name.startswith(("key", "value"))}
chunk = inputs["token_ids"]["shape"][1]
capacity = inputs["keys_0"]["shape"][2]
if len(options.prompt) >= capacity:
    parser.error(f"the file takes texts of up to {capacity} tokens. Export it with a larger input_shape")


def run(signature, ids: list[int], position: int, size: int) -> dict[str, np.ndarray]:
    """Feeds the tokens that start at `position`, padded to `size`, and puts their keys and values into the cache."""
    padded = np.array([ids + [0] * (size - len(ids))], "int32")
    results = signature(token_ids=padded, position=np.array([position], "int32"), **cache)
    for name, held in cache.items():
        held[:, :, position : position + len(ids)] = results[f"new_{name}"][:, :, : len(ids)]
    return results


# Only decode gives logits, so it takes the prompt's last token.
tokens = list(options.prompt)
for start in range(0, len(tokens) - 1, chunk):
    run(prefill, tokens[:-1][start : start + chunk], start, chunk)
for _ in range(min(options.count, capacity - len(tokens))):
    logits = run(decode, tokens[-1:], len(tokens) - 1, 1)["logits"]
    tokens.append(int(logits.argmax()))
    if tokens[-1] in options.end:
        break
print(*tokens)
