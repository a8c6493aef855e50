"""Runs the fine-tuning example on two ranks, with a tiny random Llama in place of the download."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "examples" / "finetune_smollm2.py"


def save_tiny_model(folder, words):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_the_example_learns_a_text(tmp_path):
    words = [f"w{number}" for number in range(23)]
    save_tiny_model(tmp_path, words)
    (tmp_path / "text.txt").write_text(" ".join(words * 60))
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    options = ["--recipe", "delayed", "--steps", "12", "--seq-len", "16", "--lr", "1e-2"]
    files = ["--model", tmp_path, "--text", tmp_path / "text.txt"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, SCRIPT, *options, *files],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    # Such a warning would say that some weight is not gathered in FP8.
    assert "fp8_all_gather" not in done.stderr
    before, after = re.findall(r"training loss ([\d.]+), held-out loss ([\d.]+)", done.stdout)
    assert all(float(late) < float(early) / 2 for early, late in zip(before, after, strict=True))
