"""Small transformers of stock layers."""

import keras
import numpy as np
from keras import layers

from tests.support import randomize

TOKENS, LENGTH = 80, 32


def encoder_block(x, heads, name="block", causal=False):
    width, normed = x.shape[-1], layers.LayerNormalization(name=f"{name}_norm")(x)
    attention = layers.MultiHeadAttention(heads, width // heads, name=f"{name}_attention")
    x = layers.Add()([x, attention(normed, normed, use_causal_mask=causal)])
    y = layers.Dense(2 * width, "gelu", name=f"{name}_up")(layers.RMSNormalization(name=f"{name}_rms")(x))
    return layers.Add()([x, layers.Dense(width, name=f"{name}_down")(y)])


def encoder(width=64, heads=2, length=LENGTH):
    x = keras.Input((length, 8), name="x")
    y = layers.GlobalAveragePooling1D()(encoder_block(layers.Dense(width, name="stem")(x), heads))
    return randomize(keras.Model(x, layers.Dense(4, name="logits")(y)))


def language_model(width=64, heads=2, tokens=TOKENS):
    """Of a free length, and with a tied head."""
    ids, table = (
        keras.Input((None,), dtype="int32", name="ids"),
        layers.ReversibleEmbedding(tokens, width, name="table"),
    )
    x = layers.LayerNormalization(name="last_norm")(encoder_block(table(ids), heads, causal=True))
    model = keras.Model(ids, table(x, reverse=True))
    table.embeddings.assign(np.random.normal(0, 0.3, table.embeddings.shape))
    return randomize(model)


def token_ids(count=16, length=LENGTH):
    return np.random.default_rng(0).integers(0, TOKENS, (count, length), "int32")
