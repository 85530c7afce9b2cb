"""What start-up doesn't import."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

BERT_SCORE = """
import sys
from orchestration.lazy_imports import defer_slow_imports_in_torchmetrics
defer_slow_imports_in_torchmetrics()
import torchmetrics
from torchmetrics.functional.text import bert
assert not {"transformers", "torchvision"} & set(sys.modules)

from torchmetrics.functional.image import dists
arniqa = sys.modules["torchmetrics.functional.image.arniqa"]
assert type(arniqa.transforms.Normalize(0, 1)).__name__ == "Normalize" and dists.VGG16_Weights.DEFAULT.url
assert type(arniqa.resnet50()).__name__ == "ResNet"

import transformers
transformers.BertConfig(hidden_size=4, num_attention_heads=1, num_hidden_layers=1, vocab_size=9).save_pretrained("tiny")
transformers.BertModel(transformers.BertConfig.from_pretrained("tiny")).save_pretrained("tiny")
assert type(bert.AutoModel.from_pretrained("tiny")) is transformers.BertModel
"""
DRIVER = """
import sys, orchestration
assert orchestration.sweep("digits", {"search.trials": 2, "trainer.epochs": 1}).state == "finished"
assert not {"mlflow", "torch._dynamo", "transformers"} & set(sys.modules)
"""


def test_torchmetrics_gets_transformers_and_torchvision_only_when_a_metric_needs_them():
    pytest.importorskip("transformers")
    subprocess.run([sys.executable, "-c", BERT_SCORE], check=True)


def test_a_driver_leaves_the_slowest_imports_to_other_processes_and_prints_nothing_stray():
    done = subprocess.run([sys.executable, "-c", DRIVER], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
