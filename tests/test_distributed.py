"""Two gloo ranks on the CPU, against one process. The file is also the script that the ranks run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import quantkit
from quantkit.cli import main

TOKENS = torch.arange(3, 43).view(2, 20)
CALIBRATED = ["--format", "int4", "--effort", "fast", "--calibration-tokens", "256", "--device", "cpu"]
MOE = {"num_local_experts": 3, "intermediate_size": 72}

# Halves of 96 and 160 columns end inside a tile or a group.
CASES = {
    "lut3": ("qwen2", {"hidden_size": 96, "intermediate_size": 160}, {"format": "lut3"}),
    "int4": ("llama", {"attention_bias": True, "intermediate_size": 384}, {"format": "int4", "zero_point": True}),
    "int8": ("phi3", {}, {"format": "int8", "head": "int8", "skip": "layers.0.mlp"}),
    "experts": ("mixtral", MOE, {"format": "lut3"}),
}


def packed_bytes(model):
    return sum(p.nbytes for name, p in model.named_parameters() if ".weight_" in name)


def run_rank(folder, source):
    from transformers.distributed import DistributedConfig

    torch.distributed.init_process_group("gloo")
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", source, "--output", str(folder / "shared"), *CALIBRATED])
    results = {}
    for case in CASES:
        model = AutoModelForCausalLM.from_pretrained(folder / case, distributed_config=DistributedConfig(tp_size=2))
        with torch.no_grad():
            results[case] = model(TOKENS).logits, packed_bytes(model)
    torch.save(results, folder / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for case, (family, sizes, settings) in CASES.items():
        recipe = quantkit.Recipe.from_dict(settings | {"method": "rtn"})
        quantkit.quantize(tiny_folder(family, **sizes), recipe, folder / case, device="cpu")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=localhost:0",
    ]
    command = [sys.executable, *launcher, "--local-addr=127.0.0.1", __file__, folder, tiny_folder()]
    subprocess.run(command, check=True, timeout=600, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    return folder


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("case", CASES)
def test_tensor_parallel_gives_the_same_logits_from_part_of_the_weights(folder, case):
    whole = AutoModelForCausalLM.from_pretrained(folder / case)
    for rank in (0, 1):
        logits, nbytes = torch.load(folder / f"rank{rank}.pt")[case]
        torch.testing.assert_close(logits, whole(TOKENS).logits, atol=1e-5, rtol=1e-4)
        assert 0.3 < nbytes / packed_bytes(whole) < 0.75


@pytest.mark.xdist_group("ranks")
def test_two_ranks_write_the_same_bytes_as_one(folder, tiny_folder, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", str(tiny_folder()), "--output", str(tmp_path / "shared"), *CALIBRATED])
    alone, shared = ({p.name: p.read_bytes() for p in (root / "shared").iterdir()} for root in (tmp_path, folder))
    assert alone == shared


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), sys.argv[2])
