"""Small data sets, as users have them on disk."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

_SMALL_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}


def write_images(root, names, count=4, side=20):
    """Each class is a coarse pattern of its own, with noise."""
    for name in names:
        generator = np.random.default_rng(list(str(name).encode()))
        pattern = np.kron(generator.integers(30, 225, (4, 4, 3)), np.ones((side // 4,) * 2 + (1,)))
        (root / str(name)).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = pattern + generator.integers(-30, 30, pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(root / str(name) / f"{number}.png")
    return root


def downloaded(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")


def write_image_backbone(folder):
    """A tiny vision transformer with random weights, for 16 by 16 pixels."""
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(image_size=16, patch_size=8, **_SMALL_ENCODER)
    transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def write_text_backbone(folder):
    """A tiny BERT with random weights, which knows the words ``w0`` to ``w39``."""
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(40))]
    config = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=32, **_SMALL_ENCODER
    )
    transformers.BertModel(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(folder)
    return folder


def messages(classes, count=4):
    """Each class is named by a word, which its texts repeat before one other word."""
    rows = [(f"w{c} " * (3 + n) + f"w{30 + n}", f"w{c}") for c in classes for n in range(count)]
    return pd.DataFrame(rows, columns=["text", "label"])


def sales(shops=15):
    """Shops of different lengths, each with a line of its own."""
    generator, rows = np.random.default_rng(0), []
    for shop in range(shops):
        level = generator.normal(1000, 100)
        for week in range(8 + shop % 2):
            price = round(generator.uniform(1, 3), 2)
            amount = round(level + 20 * week - 30 * price, 1)
            rows.append((f"Café {shop:02}", week, price, ["north", "south"][shop % 2], amount))
    return pd.DataFrame(rows, columns=["shop", "week", "price", "region", "amount"])
