"""Have a file generate, and compare the logits of each token with the model's for the same text."""

from typing import Any

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.decoding.rewriting import tokens_of
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.verify.agreement import runner
from qat_plugin.exporting.verify.distance import ALWAYS_ACCEPTED, NEVER_CONFIRMED, Errors
from qat_plugin.exporting.verify.tolerance import Nudged
from qat_plugin.guard.examples import Inputs
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.inference import true_float32

_PROMPTS = 2
# The most tokens in a prompt, and the most that are generated from it.
_PROMPT_LENGTH, _GENERATED = 40, 16


@true_float32()
def check_generation(model: Graph, job: Job, artifact: Artifact, examples: Inputs | None) -> dict[str, Any]:
    """The figures for the report. Raises if the two disagree. Without `examples`, the prompts are random."""
    assert job.decoder is not None
    assert artifact.generate is not None
    tokens = tokens_of(job.program)
    if examples is None:
        prompts = np.random.default_rng(0).integers(job.decoder.vocabulary_size, size=(_PROMPTS, _PROMPT_LENGTH))
    else:
        prompts = examples[job.program.inputs.index(tokens)]
    prompts = prompts[:_PROMPTS, : min(_PROMPT_LENGTH, job.decoder.length // 2)].astype(np.int32)
    start = prompts.shape[1]
    count = min(_GENERATED, job.decoder.length - start)
    generated, logits = map(np.stack, zip(*(artifact.generate(prompt, count) for prompt in prompts), strict=True))
    ids = np.concatenate([prompts, generated[:, :-1]], axis=1)
    inputs = [(ids if value is tokens else np.ones_like(ids)).astype(value.dtype) for value in job.program.inputs]

    def distance(expected: np.ndarray, found: np.ndarray) -> float:
        # What all of a token's logits have in common changes no choice, and would hide the rest.
        expected, found = (x[:, -count:] - x[:, -count:].mean(-1, keepdims=True) for x in (expected, found))
        return Errors.between([expected], [found])

    (expected,) = runner(model)(inputs)
    error = distance(expected, logits)
    if not error <= ALWAYS_ACCEPTED:
        plain, *nudged = Nudged(model, False, artifact.qvalue_errors, artifact.rounds_inputs).runs(inputs)
        limit = ALWAYS_ACCEPTED + 2 * max(distance(plain[0], outputs[0]) for outputs in nudged)
        if not error <= limit:
            raise QATError(
                f"The export generates otherwise than the model: its logits are {error:.1%} off, where rounding "
                f'explains {limit:.1%}. A custom op may not convert. format="onnx" writes the forward pass alone.'
            )
    if error > NEVER_CONFIRMED:
        artifact.not_checked.append(
            f"Whether the file's text is the model's. Its logits are {error:.0%} off, but the model's own move as far "
            "when a few of its values round the other way."
        )
    is_same = expected[:, -count:].argmax(-1) == logits.argmax(-1)
    artifact.details["Cache"] = f"for texts of up to {job.decoder.length:,} tokens. input_shape sets that"
    artifact.details["Greedy text"] = f"{is_same.sum()} of {is_same.size} tokens are the model's own choice"
    artifact.details["Compared through"] = artifact.runtime
    return {"samples": len(prompts), "relative_error": error, "top1_agreement": float(is_same.mean())}
