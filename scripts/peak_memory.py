"""The peak memory of `quantkit quantize` on a random Llama, and on one ten times as deep.

usage: peak_memory.py [options for quantkit quantize]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 4}

# A child's `ru_maxrss` starts at its parent's, so it reports its own mark.
CHILD = """
import atexit, pathlib, re
from quantkit.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
main()
"""

tokenizer = AutoTokenizer.from_pretrained("gpt2")
for depth in (4, 40):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "source"), Path(folder, "output")
        config = LlamaConfig(num_hidden_layers=depth, vocab_size=len(tokenizer), tie_word_embeddings=True, **SIZES)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
        tokenizer.save_pretrained(source)
        command = [sys.executable, "-c", CHILD, "quantize", source, "--output", output, *sys.argv[1:]]
        peak = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1]) * 1024
        size = (source / "model.safetensors").stat().st_size
        print(f"{depth} blocks: {size / 1e6:.0f} MB of weights, {peak / 1e6:.0f} MB at the peak", flush=True)
