"""Real pretrained models for tests. `make test-models` runs this file, which downloads them."""

import os
from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
RESNET = "timm/resnet18.a1_in1k"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
FILES = {
    MINILM: ["config.json", "model.safetensors", *_TOKENIZER, "special_tokens_map.json", "vocab.txt"],
    DISTILGPT2: ["config.json", "model.safetensors", "generation_config.json", *_TOKENIZER],
    RESNET: ["config.json", "model.safetensors"],
    SMOLLM: ["config.json", *_TOKENIZER, "special_tokens_map.json"],  # only for its chat template
}

# Tests get a home folder of their own, and huggingface_hub reads these variables once, when it is imported.
_CACHES = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
CACHE = Path(os.environ.setdefault("HF_HUB_CACHE", f"{os.environ.get('HF_HOME', f'{_CACHES}/huggingface')}/hub"))


def pretrained(name):
    """The name, once the model is known to be in the cache. Otherwise the test is skipped."""
    import pytest

    if not is_cached(name):
        pytest.skip(f"{name} isn't downloaded; run `make test-models`")
    return name


def is_cached(name):
    home = CACHE / f"models--{name.replace('/', '--')}"
    commit = (home / "refs/main").read_text() if (home / "refs/main").exists() else "none"
    return all((home / "snapshots" / commit / file).exists() for file in FILES[name])


def download():
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # some machines set one so large that a socket refuses it
    from huggingface_hub import hf_hub_download

    for name, files in FILES.items():
        for file in () if is_cached(name) else files:
            print(hf_hub_download(name, file))


if __name__ == "__main__":
    download()
else:
    os.environ["HF_HUB_OFFLINE"] = "1"
